# transformers<5 pins older Hugging Face libraries than the examples get, so it is installed apart.
PORTING_VENV ?= $(VENV)-porting

.PHONY: test-porting

test-porting: $(PORTING_VENV)/.libraries
	$(PORTING_VENV)/bin/python -m pytest -n 2 tests/porting $(ARGS)

$(PORTING_VENV)/.libraries: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable ".[porting]"
	touch $@

# transformers<5 pins older Hugging Face libraries than the examples get, so it is installed apart.
PORTING_VENV ?= $(VENV)-porting
CUDA ?= cuda13
CUDA_VENV ?= $(VENV)-$(CUDA)
# With fewer GPUs than this, test-gpu also runs as many processes, which share them.
PROCESSES ?= 8

.PHONY: test-porting test-finetuning test-gpu check-released

test-porting: $(PORTING_VENV)/.libraries
	$(PORTING_VENV)/bin/python -m pytest -n 2 tests/porting $(ARGS)

test-finetuning: $(VENV)/.test
	$(BIN)/python -m pytest -s tests/multihost/test_finetuning.py $(ARGS)

# Runs the code in the released manuals. It takes them from git, so it needs the history.
check-released: $(VENV)/.test $(PORTING_VENV)/.libraries
	$(BIN)/python -m pytest -rs tests/released/manuals.py::test_a_page_runs $(ARGS)
	$(PORTING_VENV)/bin/python -m pytest -rs tests/released/manuals.py::test_a_port_runs $(ARGS)

# It asks the driver before it installs gigabytes, and then JAX, which would fall back to the CPU.
test-gpu:
	@nvidia-smi -L 2>/dev/null || { echo "NOT RUN: make test-gpu needs an NVIDIA GPU, and nvidia-smi" \
		"finds none. 'python -m jaxpipe.selftest' runs on any devices." >&2; exit 1; }
	$(MAKE) $(CUDA_VENV)/.libraries
	@python=$(CUDA_VENV)/bin/python; status=0; \
	gpus=$$($$python -c 'import jax; print(jax.device_count("gpu"))') || \
		{ echo "NOT RUN: JAX can't use the GPU. With an older driver, pass CUDA=cuda12." >&2; exit 1; }; \
	$$python -m jaxpipe.selftest $(ARGS) || status=1; \
	if [ $$gpus -lt $(PROCESSES) ]; then \
		$$python -m jaxpipe.selftest --local $(PROCESSES) $(ARGS) || status=1; \
	fi; \
	$$python -m pytest -m gpu tests/test_gpu.py || status=1; \
	exit $$status

$(PORTING_VENV)/.libraries: LIBRARIES := ".[porting]"
$(CUDA_VENV)/.libraries: LIBRARIES := ".[test]" "jax[$(CUDA)]"
$(PORTING_VENV)/.libraries $(CUDA_VENV)/.libraries: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable $(LIBRARIES)
	touch $@

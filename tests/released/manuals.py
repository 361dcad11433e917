"""The code in the released manuals still runs, with its assertions, against today's source.

What a page prints is not compared, since a plan's estimates and wording may change. The pages come
from git, and a checkout may lack the history, so only `make check-released` collects this file.
"""

import jax
import manual
import pytest
from helpers import flax_nnx

RELEASES = "1e41c1d", "4372f84"

PORTS = "Hugging Face", "Keras"
"""The sections of the porting page whose libraries have an environment of their own."""


def scripts():
    """Each page that has code is one script, but each section of the porting page is its own."""
    for commit in RELEASES:
        for page in manual.pages_of(commit):
            if page.endswith("porting.md"):
                yield from ((page, section) for section in manual.sections(page) if section)
            elif manual.blocks(page, "python"):
                yield page, None


SCRIPTS = list(scripts())


@pytest.fixture(autouse=True)
def as_a_lone_script(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.syspath_prepend(manual.ROOT / "examples")
    # The page on several hosts runs in this one process, and must not look for a cluster.
    monkeypatch.setattr(jax.distributed, "initialize", lambda: None)


@pytest.mark.parametrize(("page", "section"), [each for each in SCRIPTS if each[1] not in PORTS])
def test_a_page_runs(page, section):
    if any("nnx" in block for block in manual.blocks(page, "python", section)):
        flax_nnx()
    manual.run(page, section)


@pytest.mark.parametrize(("page", "section"), [each for each in SCRIPTS if each[1] in PORTS])
def test_a_port_runs(page, section):
    manual.run(page, section)

"""docs/architecture.md lists every pass and file, and imports point down the order it gives."""

import ast
import graphlib
import re

import manual
import pytest

from jaxpipe.passes import PASSES

PACKAGE = manual.ROOT / "jaxpipe"


def layers():
    """The folders and files of the package, from the top down, as the manual's table lists them."""
    page = manual.read("docs/architecture.md")
    table = page[page.index("| in `jaxpipe/` |") :].split("\n\n")[0]
    return re.findall(r"^\| `(\w+)(?:/|\.py)` \|", table, re.MULTILINE)


def listed_files():
    """The path of each file that the manual has a line for, under the title of its folder."""
    found = []
    for line in manual.sections("docs/architecture.md")["The code"].splitlines():
        if title := re.fullmatch(r"### `(.+/)`", line):
            folder = title[1]
        elif item := re.match(r"- `(\S+)` \S", line):
            found.append(folder + item[1])
    return found


def imports(package):
    """For each module, the modules of the package that it imports, at any depth of nesting."""
    files = {
        ".".join(path.relative_to(package.parent).with_suffix("").parts): path
        for path in package.rglob("*.py")
    }
    files = {name.removesuffix(".__init__"): path for name, path in files.items()}
    found = {}
    for module, path in files.items():
        names = set()
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                names.update(alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                inner = (f"{node.module}.{alias.name}" for alias in node.names)
                names.update(name if name in files else node.module for name in inner)
        found[module] = names & set(files)
    return found


def upward(package, order):
    """The imports that point up, or from one pass into another."""

    def height(module):
        return -order.index(module.split(".")[1]) if "." in module else 1

    def pass_of(module):
        parts = module.split(".")
        return parts[2] if parts[1:2] == ["passes"] and set(parts[2:3]) & PASS_NAMES else None

    return [
        (module, other)
        for module, others in imports(package).items()
        for other in sorted(others)
        if height(other) > height(module)
        or (pass_of(other) not in (None, pass_of(module)) and module != "jaxpipe.passes")
    ]


PASS_NAMES = {each.name for each in PASSES}


def test_the_manual_lists_every_layer():
    found = {path.stem for path in PACKAGE.iterdir() if path.is_dir() or path.suffix == ".py"}
    assert sorted(layers()) == sorted(found - {"__init__", "__pycache__"})


def test_the_manual_has_one_line_for_each_file():
    files = [path.relative_to(manual.ROOT).as_posix() for path in PACKAGE.rglob("*.py")]
    assert sorted(listed_files()) == sorted(files)


def test_the_manual_has_the_passes_in_order():
    section = manual.sections("docs/architecture.md")["One step through the passes"]
    assert re.findall(r"^\| `(\w+)` \|", section, re.MULTILINE) == [each.name for each in PASSES]


def test_imports_point_down():
    assert upward(PACKAGE, layers()) == []


def test_no_import_cycle():
    assert list(graphlib.TopologicalSorter(imports(PACKAGE)).static_order())


def test_each_pass_is_the_module_of_its_name():
    modules = [getattr(each.run, "func", each.run).__module__ for each in PASSES]
    assert modules == [f"jaxpipe.passes.{each.name}" for each in PASSES]


def test_schedules_need_no_jax():
    for path in (PACKAGE / "schedules").glob("*.py"):
        assert not re.search(r"^\s*(from|import) jax\b", path.read_text("utf-8"), re.MULTILINE)


@pytest.mark.parametrize(
    ("file", "line", "other"),
    [
        ("ir/program.py", "def late():\n    import jaxpipe.api.step", "jaxpipe.api.step"),
        ("ir/program.py", "from jaxpipe.api import step", "jaxpipe.api.step"),
        ("ir/program.py", "from jaxpipe import Step", "jaxpipe"),
        ("passes/hoist.py", "from jaxpipe.passes.cut import run", "jaxpipe.passes.cut"),
    ],
)
def test_an_import_that_points_up_is_found(file, line, other, tmp_path):
    for name in "__init__.py", "api/step.py", "passes/cut.py", file:
        (path := tmp_path / "jaxpipe" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(line if name == file else "")
    assert [target for _, target in upward(tmp_path / "jaxpipe", layers())] == [other]

"""Installs jaxpipe as a user would, and runs the README's first example outside the checkout.

It installs a wheel of the working tree, and the last commit by its git URL, each into a new
virtual environment.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SECONDS = 900


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m checks.install", description=__doc__)
    parser.add_argument("--readme", type=Path, default=ROOT / "README.md")
    readme = parser.parse_args().readme
    example = re.search(r"^```python\n(.*?)^```", readme.read_text(), re.DOTALL | re.MULTILINE)
    if example is None:
        sys.exit(f"{readme} has no Python example.")

    for name, find_source in ("a wheel", build_wheel), ("a git URL", git_url):
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            venv.create(folder / "env", with_pip=True)
            (folder / "example.py").write_text(example[1])
            python(folder, "-m", "pip", "install", "--quiet", find_source(folder))
            python(folder, "example.py")
        print(f"ok      installed from {name}, the example runs", flush=True)


def build_wheel(folder: Path) -> str:
    python(folder, "-m", "pip", "wheel", "--quiet", "--no-deps", str(ROOT))
    return str(next(folder.glob("*.whl")))


def git_url(folder: Path) -> str:
    return f"git+{ROOT.as_uri()}"


def python(folder: Path, *arguments: str) -> None:
    """Runs the Python of `folder`, without the settings that could make up for a bad install."""
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "JAX_", "XLA_"))}
    command = [folder / "env/bin/python", *arguments]
    if subprocess.run(command, cwd=folder, env=clean, timeout=SECONDS).returncode:
        sys.exit(f"FAILED  python {' '.join(arguments)}")


if __name__ == "__main__":
    main()

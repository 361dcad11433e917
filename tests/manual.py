"""The README and the pages of the manual."""

import re
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]


def git(*arguments):
    command = ["git", "-C", ROOT, *arguments]
    return subprocess.run(command, stdout=subprocess.PIPE, encoding="utf-8", check=True).stdout


def pages_of(commit):
    """The pages of an earlier manual, named as git names them: "1e41c1d:docs/plan.md"."""
    paths = git("ls-tree", "--name-only", commit, "README.md", "docs/").splitlines()
    return [f"{commit}:{path}" for path in paths if path.endswith(".md")]


def read(page):
    """The text of one of `PAGES`, or of a page from `pages_of`."""
    if isinstance(page, str) and ":" in page:
        return git("show", page)
    return (ROOT / page).read_text(encoding="utf-8")


def sections(page):
    """The text under each second-level title. What comes before the first has the title ""."""
    parts = ["", *re.split(r"^## (.*)\n", read(page), flags=re.MULTILINE)]
    return dict(zip(parts[::2], parts[1::2], strict=True))


def blocks(page, language, section=None):
    """A page's code. Given a `section`, only that of the introduction and of that section."""
    text = read(page) if section is None else sections(page)[""] + sections(page)[section]
    return re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run(page, section=None):
    """Runs those Python blocks as one script, and returns its variables."""
    variables = {"__name__": "__main__"}
    exec(compile("\n".join(blocks(page, "python", section)), page, "exec"), variables)
    return variables

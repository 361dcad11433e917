"""The README and the pages of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted(ROOT.glob("docs/*.md")))]


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", read(page), re.DOTALL | re.MULTILINE)


def run(page):
    """Runs a page's Python blocks as one script, and returns its variables."""
    variables = {"__name__": "__main__"}
    exec(compile("\n".join(blocks(page, "python")), page, "exec"), variables)
    return variables

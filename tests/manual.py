"""The code in the README and in docs/, for the tests that run it."""

import re

from helpers import ROOT

PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]


def blocks(page, fence):
    """`fence` is a regular expression for what follows the three backticks."""
    return re.findall(rf"^```(?:{fence})\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


(OVERVIEW,) = blocks("docs/index.md", "python")  # The guides' code goes on from it.


def run(*code):
    """Runs the blocks as one program, and gives its names."""
    names = {"__name__": "__main__"}
    exec(compile("\n".join(code), "the manual", "exec"), names)
    return names

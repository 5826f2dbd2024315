"""The manual's pages and their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.glob("*.md")])
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)


def code_blocks(page):
    """The language and the text of each."""
    return CODE_BLOCK.findall(page.read_text("utf-8"))


def prose(page):
    return CODE_BLOCK.sub("", page.read_text("utf-8"))

import re

import pytest

from tests.manual.pages import DOCS, PAGES, ROOT, prose


def links(page):
    """The file and the anchor of each link that stays in the repository."""
    for link in re.findall(r"\]\((?!\w+://)([^)\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    assert [file for file, _ in links(page) if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in links(page) if anchor and anchor not in anchors(file)] == []


def test_the_readme_links_to_every_page():
    assert set(DOCS.glob("*.md")) <= {file for file, _ in links(ROOT / "README.md")}


def test_every_file_that_the_architecture_page_names_exists():
    paths = re.findall(r"`([\w/]+(?:\.py|/))`", prose(DOCS / "architecture.md"))
    assert paths
    assert [path for path in paths if not any((top / path).exists() for top in (ROOT, ROOT / "ticktrim"))] == []

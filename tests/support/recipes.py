"""The code of the docs' recipes, for tests that run it."""

import re
from typing import NamedTuple

from tests.support.processes import ROOT

PAGES = [*sorted(ROOT.glob("README*.md")), ROOT / "workers/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


class Block(NamedTuple):
    language: str
    title: str
    code: str


def blocks(page, *languages):
    """The page's fenced blocks in those languages, or all of them."""
    found = re.findall(r'(?ms)^ *```(\w+)(?: title="(\S+)")?\n(.*?)^ *```', page.read_text())
    return [Block(*each) for each in found if not languages or each[0] in languages]


def files_of(pages, language):
    """The code of the blocks that have a file's name, by that name."""
    return {block.title: block.code for page in pages for block in blocks(page, language) if block.title}


def recipe(file_name, page_name="recipes.md"):
    page = ROOT / "docs/how-to" / page_name
    [code] = [block.code for block in blocks(page, "python") if block.title == file_name]
    return code


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)

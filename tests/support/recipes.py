"""The code of the docs' recipes, for tests that run it."""

import re

from tests.support.processes import ROOT

PAGES = [*sorted(ROOT.glob("README*.md")), ROOT / "workers/README.md", *sorted(ROOT.glob("docs/**/*.md"))]


def recipe(file_name, page_name="recipes.md"):
    page = (ROOT / "docs/how-to" / page_name).read_text()
    [code] = re.findall(rf'(?ms)^```python title="{re.escape(file_name)}"\n(.*?)^```', page)
    return code


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)

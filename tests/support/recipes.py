"""The code of docs/recipes.md, for tests that run it."""

import re

from tests.support.processes import ROOT


def recipe(file_name):
    page = (ROOT / "docs/recipes.md").read_text()
    [code] = re.findall(rf'(?ms)^```python title="{re.escape(file_name)}"\n(.*?)^```', page)
    return code


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)

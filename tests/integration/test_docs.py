"""The examples in the docs run, and print what their comments say."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r'^```python(?: title="(\S+)")?\n(.*?)^```', re.MULTILINE | re.DOTALL)


@pytest.fixture
def python(where, tmp_path):
    """Runs Python in a folder that has every example with a file name."""
    for page in PAGES:
        for name, code in BLOCK.findall(page.read_text()):
            if name:
                (tmp_path / name).write_text(code)
    names = {"REACH_URL": "url", "REACH_STORE_URL": "store", "REACH_NAMESPACE": "namespace"}
    env = os.environ | {variable: where[name] for variable, name in names.items()}

    def python(*arguments, input=None):
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=env, input=input, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return python


@pytest.mark.parametrize(
    ("page", "target"),
    [
        ("README.md", "summarizer.py"),
        ("docs/quickstart.md", "greeter.py"),
        ("docs/producing.md", "library.py"),
        ("docs/protocol.md", "workers.text"),
    ],
)
def test_a_caller_prints_what_its_page_says(python, reach, page, target):
    reach.spawn("worker", target).wait_for("worker ready")
    _, code = BLOCK.findall((ROOT / page).read_text())[-1]
    expected = re.findall(r"print\(.*\)  # (.*)", code)
    assert expected
    assert python("-c", code).splitlines()[: len(expected)] == expected


def test_the_example_tests_pass(python):
    assert "2 passed" in python("-m", "pytest", "test_library.py")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)(?:#[^)]*)?\)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []


WEB_USER = """
from fastapi.testclient import TestClient
from webapp import app

with TestClient(app) as before:
    task_id = before.post("/readings?title=dune").json()
with TestClient(app) as reloaded:
    assert reloaded.get("/readings/unknown").status_code == 404
    print(reloaded.get(f"/readings/{task_id}", headers={"Last-Event-ID": "5"}).text)
"""


def test_the_recipes_do_what_they_say(python, reach):
    reach.spawn("worker", "library.py").wait_for("worker ready")
    events = python("-c", WEB_USER).strip().split("\n\n")
    assert events == ['id: 6\nevent: chunk\ndata: "spice."', "event: end\ndata: succeeded"]
    assert python("batch.py", input="dune\n") == "succeeded now\n"
    assert python("batch.py", input="dune\nemma\n") == "succeeded earlier\nfailed now\n"
    assert python("-c", "from views import blurb; print(blurb('dune')[0], blurb('emma')[0])") == "200 404\n"


def commands(heading):
    """The arguments of each `reach` command in the first shell block of a recipe."""
    recipe = (ROOT / "docs/recipes.md").read_text().split(f"## {heading}\n")[1]
    block = recipe.split("```sh\n")[1].split("```")[0]
    return [shlex.split(line, comments=True)[1:] for line in block.splitlines()]


def output(reach, *arguments):
    done = reach.run(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.usefixtures("python")
def test_the_canary_recipe_gives_a_tenth_and_takes_it_back(reach):
    reach.spawn("worker", "library.py").wait_for("worker ready")
    shares = []
    for command in commands("A 10% canary and its rollback"):
        if command[0] == "worker":
            reach.spawn(*command).wait_for("worker ready")
        else:
            shares += re.findall(r"book\.find +library@2\.0\.0 +\d+ +(\S+)%", output(reach, *command))
    assert shares == ["10.0", "0.0"]


def test_the_dead_letter_recipe_replays_only_the_task_that_it_finds(python, reach, tmp_path):
    broken = reach.spawn("worker", "library.py").wait_for("worker ready")
    for title, key in [("ulysses", "order-1041"), ("emma", "order-1042")]:
        assert reach.run("call", "book.read", f"title={title}", "--key", key).returncode == 1
    broken.terminate()
    broken.wait()
    library = tmp_path / "library.py"
    library.write_text(library.read_text().replace('"dune"', '"emma"'))
    reach.spawn("worker", "library.py").wait_for("worker ready")

    letters = output(reach, "dead", "show", "--all", "--capability", "book.read", "--json")
    [task_id] = python("find_dead.py", "title", "emma", input=letters).split()
    ids = {"TASK_ID": task_id}
    for command in commands("Find and replay one dead task"):
        printed = output(reach, *(ids.get(word, word) for word in command))
        assert ids.get("NEW_ID", task_id) in printed
        if command[:2] == ["dead", "replay"]:
            ids["NEW_ID"] = printed.split(" replayed as ")[1].strip()
    assert "succeeded" in printed
    assert re.findall(r"KeyError: '(\w+)'", output(reach, "dead", "list")) == ["ulysses"]

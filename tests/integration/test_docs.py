"""The examples in the docs run, and print what their comments say."""

import json
import os
import re
import shlex
import subprocess
import sys

import pytest

from tests.support.processes import ROOT
from tests.support.recipes import PAGES, blocks, files_of, write_files


@pytest.fixture
def python(where, tmp_path):
    """Runs Python in a folder that has every example with a file name."""
    write_files(tmp_path, files_of(PAGES, "python"))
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
    ("page", "targets"),
    [
        ("README.md", "summarizer.py"),
        ("README.zh.md", "summarizer.py"),
        ("docs/quickstart.md", "greeter.py"),
        ("docs/concepts.md", "till.py"),
        ("docs/how-to/children.md", "digest.py workers.text"),
        ("docs/how-to/durable.md", "refunds.py"),
        ("docs/how-to/sharing.md", "helpdesk.py"),
        ("docs/how-to/files.md", "printer.py"),
        ("docs/how-to/meta-and-hooks.md", "accounts.py"),
        ("docs/reference/clients.md", "library.py"),
        ("docs/reference/protocol.md", "workers.text"),
    ],
)
def test_a_caller_prints_what_its_page_says(python, reach, page, targets):
    reach.spawn("worker", *targets.split()).wait_for("worker ready")
    printed = re.compile(r"print\(.*\)  # (.*)")
    code = [block.code for block in blocks(ROOT / page, "python") if printed.search(block.code)][-1]
    expected = printed.findall(code)
    assert python("-c", code).splitlines()[: len(expected)] == expected


def test_the_typed_call_gives_a_book(python, reach):
    reach.spawn("worker", "library.py").wait_for("worker ready")
    assert python("typed_reader.py") == "A desert planet and its spice.\n"


@pytest.mark.parametrize(
    ("arguments", "count"),
    [(["test_library.py", "test_refunds.py", "-p", "asyncio"], 4), (["test_views.py"], 2)],
)
def test_the_example_tests_pass(python, arguments, count):
    assert f"{count} passed" in python("-m", "pytest", "--disable-plugin-autoload", *arguments)


def test_the_yaml_files_pass_the_check_and_the_workflow_runs(reach, tmp_path):
    files = files_of(PAGES, "yaml")
    write_files(tmp_path, files)
    assert len(files) >= 4 and json.loads(output(reach, "check", *files, "workers.text", "--json"))["ok"]
    reach.spawn("worker", "index.yaml", "workers.text").wait_for("worker ready")
    assert "queues" in output(
        reach, "call", "articles.index", 'articles=["Queues hold tasks. Empty queues."]'
    )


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


def shell_lines(page, heading):
    """The first shell block of a recipe."""
    recipe = (ROOT / "docs/how-to" / page).read_text().split(f"## {heading}\n")[1]
    return recipe.split("```sh\n")[1].split("```")[0].splitlines()


def arguments_of(line):
    return shlex.split(line, comments=True)[1:]


def output(reach, *arguments):
    done = reach.run(*arguments)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.usefixtures("python")
def test_the_canary_recipe_gives_a_tenth_and_takes_it_back(reach):
    reach.spawn("worker", "library.py").wait_for("worker ready")
    shares = []
    for command in map(arguments_of, shell_lines("deploy.md", "A 10% canary and its rollback")):
        if command[0] == "worker":
            reach.spawn(*command).wait_for("worker ready")
        else:
            shares += re.findall(r"book\.find +library@2\.0\.0 +\d+ +(\S+)%", output(reach, *command))
    assert shares == ["10.0", "0.0"]


@pytest.mark.usefixtures("python")
def test_the_dead_letter_recipe_replays_only_the_task_that_it_finds(reach, tmp_path):
    broken = reach.spawn("worker", "library.py").wait_for("worker ready")
    for title, key in [("ulysses", "order-1041"), ("emma", "order-1042")]:
        assert reach.run("call", "book.read", f"title={title}", "--key", key).returncode == 1
    broken.terminate()
    broken.wait()
    library = tmp_path / "library.py"
    library.write_text(library.read_text().replace('"dune"', '"emma"'))
    reach.spawn("worker", "library.py").wait_for("worker ready")

    letters = json.loads(output(reach, "dead", "show", "--all"))
    [task_id] = [letter["task_id"] for letter in letters if letter["params"] == {"title": "emma"}]
    for line in shell_lines("console.md", "Find and replay one dead task"):
        line = line.replace("TASK_ID", task_id)
        line = re.sub(r"\$\((.*)\)", lambda inner: output(reach, *arguments_of(inner[1])), line)
        printed = output(reach, *arguments_of(line))
        assert (line.split()[2] if line.startswith("reach task ") else task_id) in printed
    assert "succeeded" in printed
    assert re.findall(r"KeyError: '(\w+)'", output(reach, "dead", "list")) == ["ulysses"]

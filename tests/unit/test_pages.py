"""What can be checked of the docs without a broker: links, commands and fragments of Python."""

import ast
import re
import shlex

import pytest
import typer.main

from reach_mq.cli.app import app
from tests.support.processes import ROOT
from tests.support.recipes import PAGES, blocks

REACH = typer.main.get_command(app)
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def without_code(page):
    return re.sub(r"(?ms)^```.*?^```", "", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", without_code(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", without_code(page)):
        yield (page.parent / file).resolve() if file else page, anchor


def broken_links(page):
    return [
        f"{target.name}#{anchor}"
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]


def unknown_words(line):
    """The subcommands and flags of a `reach` command line that the program does not have."""
    command = REACH
    for word in shlex.split(line, comments=True)[1:]:
        flags = {"--help", *(flag for param in command.params for flag in param.opts + param.secondary_opts)}
        if word.startswith("--"):
            if word not in flags:
                yield word
        elif word in getattr(command, "commands", {}):
            command = command.commands[word]
        elif getattr(command, "commands", None) and not command.invoke_without_command:
            yield word


@each_page
def test_links_lead_somewhere(page):
    assert broken_links(page) == []


def test_a_link_to_a_missing_page_or_heading_is_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("# A `call`, and more\n[a](#a-call-and-more) [b](page.md#gone) [c](#lost) [d](other.md)")
    assert broken_links(page) == ["page.md#gone", "page.md#lost", "other.md#"]


def test_the_readme_leads_to_every_page():
    readme = ROOT / "README.md"
    assert set(PAGES) - {target for target, _ in links(readme)} == {readme}


def test_the_code_names_only_pages_that_exist():
    sources = [*ROOT.glob("reach_mq/**/*.py"), *ROOT.glob("workers/node/*.js"), *ROOT.glob("benchmarks/*.py")]
    named = {name for source in sources for name in re.findall(r"docs/[\w/-]+\.md", source.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


@each_page
def test_python_compiles(page):
    for block in blocks(page, "python"):
        compile(block.code, page.name, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)


@each_page
def test_commands_and_their_flags_exist(page):
    shell = "\n".join(block.code for block in blocks(page, "sh", "console"))
    lines = re.findall(r"(?m)^[ $]*(reach .*)", re.sub(r"\$\((reach .*?)\)(.*)", r"ID\2\n\1", shell))
    assert [word for line in lines for word in unknown_words(line)] == []


def test_a_wrong_command_or_flag_is_found():
    assert list(unknown_words("reach dead replay ID --all --forced  # --not-this")) == ["--forced"]
    assert list(unknown_words("reach dead revive")) == ["revive"]

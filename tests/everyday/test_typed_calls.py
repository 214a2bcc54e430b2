"""`remote`, `run`, and what a type checker knows."""

import inspect
import re
import subprocess
import sys
import typing
from pathlib import Path

import pytest
from pydantic import BaseModel

from reach_mq import Agent, Client, ConfigError, Context, Fail, SyncContext, TaskError, remote
from reach_mq.client.options import CallOptions, StreamOptions, SubmitOptions
from reach_mq.testing import Fabric, SyncFabric, fake_context
from tests.support.processes import ROOT


@remote("book.find")
def find(title: str, edition: int = 1, language: str = ...) -> "Book": ...


class Book(BaseModel):
    title: str
    edition: int
    language: str


@remote("book.shelve")
async def shelve(book: Book) -> list[Book]: ...


def library():
    agent = Agent("library", calls=["book.*"])

    @agent.capability("book.find")
    async def find_book(title: str, edition: int, language: str = "en") -> Book:
        if title == "lost":
            raise Fail("not_found")
        return Book(title=title, edition=edition, language=language)

    @agent.capability("book.shelve")
    async def shelve_book(book: Book, ctx: Context[None]) -> list[Book]:
        return [book, await ctx.run(find(book.title), step="find", timeout=9)]

    @agent.capability("book.edition")
    def edition(title: str, ctx: SyncContext[None]) -> list[int]:
        return [ctx.run(find(title, 2)).edition, ctx.submit(find(title, 3)).result().unwrap(Book).edition]

    return agent


DUNE = Book(title="dune", edition=1, language="en")


async def test_run_gives_the_declared_type_from_a_client_and_from_both_contexts():
    async with Fabric(library()) as fabric:
        client = fabric.client
        assert await client.run(find(title="dune"), timeout=30) == DUNE
        assert fabric.calls("book.find") == [{"title": "dune", "edition": 1}]
        assert await client.run(shelve(DUNE)) == [DUNE, DUNE]
        assert (await client.call("book.edition", {"title": "dune"})).result == [2, 3]
        assert (await (await client.submit(find("dune"), priority=9)).result()).unwrap(Book) == DUNE


def test_a_sync_client_runs_them_too():
    with SyncFabric(library()) as fabric:
        assert fabric.client.run(find("dune")) == fabric.client.call(find("dune")).unwrap(Book) == DUNE


async def test_a_failure_and_a_result_of_another_type_are_task_errors():
    async with Fabric(library()) as fabric:
        with pytest.raises(TaskError, match="not_found"):
            await fabric.client.run(shelve(Book(title="lost", edition=1, language="en")))
        fabric.stub("book.find", {"title": "s3cret"})
        with pytest.raises(
            TaskError, match=r"invalid_result: .*`book.find`: edition: Field required"
        ) as error:
            await fabric.client.run(find("dune"))
    assert error.value.reply.result == {"title": "s3cret"} and "s3cret" not in str(error.value)


async def test_a_fake_context_runs_them_against_its_stubs():
    assert await fake_context(stubs={"book.find": DUNE}).run(find("dune")) == DUNE


async def test_wrong_uses_say_what_is_right():
    with pytest.raises(TypeError, match="title"):
        find(name="dune")
    with pytest.raises(ConfigError, match="needs a capability's name"):
        remote(lambda: None)
    with pytest.raises(ConfigError, match="To ask by name, use `call`"):
        await Client().run("book.find")
    with pytest.raises(ConfigError, match="has its params"):
        await Client().call(find("dune"), {"edition": 2})


@pytest.mark.parametrize(
    ("method", "options"),
    [(Client.call, CallOptions), (Client.stream, StreamOptions), (Client.submit, SubmitOptions)],
)
def test_the_typed_options_are_those_of_the_client(method, options):
    keywords = [
        p for p in inspect.signature(method, eval_str=True).parameters.values() if p.kind is p.KEYWORD_ONLY
    ]
    assert {p.name: p.annotation for p in keywords} == typing.get_type_hints(options)


@pytest.mark.slow
def test_mypy_finds_each_mistake_in_a_users_program_and_nothing_else(tmp_path):
    program = Path(__file__).with_name("typed_program.py")
    lines = enumerate(program.read_text().splitlines(), 1)
    marked = {
        (number, found[1]) for number, line in lines if (found := re.search(r"# wrong: ([\w-]+)$", line))
    }
    options = ["--strict", "--disable-error-code=empty-body", "--config-file=", "--follow-imports=silent"]
    command = [sys.executable, "-m", "mypy", *options, f"--cache-dir={tmp_path}", str(program)]
    output = subprocess.run(command, cwd=ROOT, capture_output=True, encoding="utf-8").stdout
    reported = {(int(number), code) for number, code in re.findall(r":(\d+): error: .*\[([\w-]+)\]", output)}
    assert reported == marked and len(marked) > 10, output


@remote("book.read")
def read(title: str) -> typing.AsyncIterator[str]: ...


async def test_a_declared_stream_is_its_list_and_a_fabric_knows_a_declaration():
    async with Fabric() as fabric:
        fabric.stub(read, ["a", "b"])
        assert (await fabric.client.run(read("dune")), fabric.calls(read)) == (
            ["a", "b"],
            [{"title": "dune"}],
        )
        with pytest.raises(ConfigError, match="the call of a `@remote` function"):
            await fabric.client.call(read, {"title": "dune"})


def test_a_result_that_cannot_travel_is_refused_before_the_task_is_sent():
    @remote("book.open")
    def wrong() -> subprocess.Popen: ...

    with pytest.raises(ConfigError, match="JSON cannot carry"):
        wrong()

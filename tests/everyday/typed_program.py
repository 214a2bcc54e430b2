"""A user's program, for mypy to read. Each mistake is marked with the code that it must get."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import assert_type

from reach_mq import Agent, Client, Context, File, SyncClient, SyncContext, remote

agent = Agent("library")


@dataclass
class Book:
    title: str


@dataclass
class State:
    shelf: list[Book]


@remote("book.find")
def find(title: str, edition: int = 1) -> Book: ...


@remote("book.scan")
async def scan(book: Book) -> File: ...


async def produce(client: Client) -> None:
    book = assert_type(await client.run(find(title="dune"), timeout=30, meta={"tenant": "acme"}), Book)
    assert_type(await (await client.run(scan(book))).read(), bytes)
    await client.submit(find("dune"), delay=5)
    await client.run(find(title=3))  # wrong: arg-type
    await client.run(find("dune", year=1965))  # wrong: call-arg
    print((await client.run(find("dune"))).author)  # wrong: attr-defined
    await client.run(find("dune"), timeuot=30)  # wrong: call-arg
    await client.run(find("dune"), meta={"tenant": 7})  # wrong: dict-item
    await client.run("book.find")  # wrong: arg-type
    client.map("book.find", [], idempotency_key="k")  # wrong: call-arg
    await client.ask("find dune", priority="high")  # wrong: arg-type


def produce_sync(client: SyncClient) -> None:
    assert_type(client.run(find("dune"), priority=9), Book)
    client.call("book.find", timeout="long")  # wrong: arg-type
    client.submit(find("dune"), timeout=30)  # wrong: call-arg
    client.stream("book.find", delay=5)  # wrong: call-arg


@agent.around
def hook(ctx: Context[State] | SyncContext[State]) -> Iterator[None]:
    assert_type(ctx.meta["tenant"], str)
    yield


@agent.capability("book.first")
async def first(ctx: Context[State]) -> Book:
    ctx.state.shelf.append("dune")  # wrong: arg-type
    await ctx.call("book.find", idempotency="k")  # wrong: call-arg
    await ctx.submit("book.find", delay="soon")  # wrong: arg-type
    return await ctx.run(find("dune"), step="find")


@agent.capability("book.title")
def title(ctx: SyncContext) -> str:
    print(ctx.state.anything)
    return ctx.run(find("dune"))  # wrong: return-value

"""`reach call` and `reach submit`."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncIterator, Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reach_mq.cli import following
from reach_mq.cli import params as parsing
from reach_mq.cli.common import AnyUrl, Json, err, print_json, print_reply, run
from reach_mq.cli.saving import Save, Saver
from reach_mq.client.mapping import windowed
from reach_mq.protocol.errors import ConfigError, ReachError
from reach_mq.protocol.messages import Reply, TaskError
from reach_mq.protocol.names import matches

if TYPE_CHECKING:
    from reach_mq.client.client import Client

app = typer.Typer()

Name = Annotated[
    str, typer.Argument(metavar="CAP", help="A capability, an alias, or a pattern such as 'text.*'.")
]
Pairs = Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", help="Params, typed by the schema.")]
Params = Annotated[
    str | None, typer.Option("--params", metavar="JSON|@FILE|-", help="Params as a JSON object.")
]
Each = Annotated[Path | None, typer.Option(metavar="FILE.jsonl", help="One task for each line of params.")]
Window = Annotated[int, typer.Option(min=1, help="With --each, how many tasks are in flight.")]
Priority = Annotated[int, typer.Option(min=0, max=9, help="The priority. 9 goes first.")]
Key = Annotated[
    str | None,
    typer.Option(
        "--key", help="The idempotency key. With --each, the Nth task gets KEY:N, so a rerun resumes."
    ),
]
TraceId = Annotated[str | None, typer.Option(help="Join this trace.")]
AgentName = Annotated[
    str | None, typer.Option("--agent", metavar="NAME[@VERSION]", help="Only this agent may run it.")
]
RequireAgent = Annotated[
    bool, typer.Option("--require-agent", help="Refuse, not queue, if no instance is live.")
]
Meta = Annotated[
    list[str] | None,
    typer.Option(metavar="KEY=VALUE", help="Meta for the task and its children. May be repeated."),
]
Stream = Annotated[
    bool, typer.Option("--stream", help="Print its chunks as they come. Ctrl-C then cancels the task.")
]

# Sends one task, given its params and its number in `--each`.
# What it gives prints the outcome, when its turn has come, and gives the exit code.
Send = Callable[["Client", dict[str, Any], int | None], Coroutine[Any, Any, Callable[[], int]]]


@app.command()
def call(
    capability: Name,
    pairs: Pairs = None,
    params: Params = None,
    each: Each = None,
    window: Window = 128,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds for queueing, running and retries.")] = 300,
    priority: Priority = 4,
    key: Key = None,
    trace_id: TraceId = None,
    agent: AgentName = None,
    require_agent: RequireAgent = False,
    meta: Meta = None,
    save: Save = None,
    stream: Stream = False,
    url: AnyUrl = None,
    json: Json = False,
) -> None:
    """Run a task and print its result."""
    carried, saver = parsing.meta_from(meta), Saver(save) if save else None
    if stream and (each or save):
        raise ConfigError("--stream prints the chunks of one task, so it takes neither --each nor --save.")

    async def send(client: Client, params: dict[str, Any], number: int | None) -> Callable[[], int]:
        options: dict[str, Any] = {
            "timeout": timeout,
            "priority": priority,
            "idempotency_key": _numbered(key, number),
            "trace_id": trace_id,
            "agent": agent,
            "require_agent": require_agent,
            "meta": carried,
        }
        if stream:
            code = await following.stream(client, capability, params, json, **options)
            return lambda: code
        if each:
            reply = await client.call(capability, params, **options)
        else:
            reply = await following.call(client, capability, params, **options)
        if saver:
            await _save(saver, client, reply)
        return lambda: print_reply(reply, json=json, one_line=bool(each))

    raise typer.Exit(
        run(_produce(send, url, capability, pairs or [], params, each, window, keyed=bool(key), waits=True))
    )


@app.command()
def submit(
    capability: Name,
    pairs: Pairs = None,
    params: Params = None,
    each: Each = None,
    window: Window = 128,
    expires: Annotated[
        float | None, typer.Option(min=0, help="A deadline in seconds, after the delay.")
    ] = None,
    delay: Annotated[float | None, typer.Option(min=0, help="Seconds before it may start.")] = None,
    callback_url: Annotated[str | None, typer.Option(help="The gateway POSTs the reply here.")] = None,
    topic: Annotated[
        str | None, typer.Option(help="Publish the reply to the results exchange, with this routing key.")
    ] = None,
    updates: Annotated[bool, typer.Option("--updates", help="Store its progress and chunks.")] = False,
    priority: Priority = 4,
    key: Key = None,
    trace_id: TraceId = None,
    agent: AgentName = None,
    require_agent: RequireAgent = False,
    meta: Meta = None,
    task_id: Annotated[
        str | None,
        typer.Option(
            metavar="ID",
            help="The task's id. The same id again is the same task. With --each, the Nth gets ID:N.",
        ),
    ] = None,
    url: AnyUrl = None,
    json: Json = False,
) -> None:
    """Queue a task and print its id."""
    if task_id == "":
        raise ConfigError("--task-id is empty. Give an id, or leave it out to get a new one.")
    carried = parsing.meta_from(meta)

    async def send(client: Client, params: dict[str, Any], number: int | None) -> Callable[[], int]:
        try:
            task = await client.submit(
                capability,
                params,
                expires=expires,
                delay=delay,
                callback_url=callback_url,
                topic=topic,
                updates=updates,
                reply=False,
                priority=priority,
                idempotency_key=_numbered(key, number),
                trace_id=trace_id,
                agent=agent,
                require_agent=require_agent,
                task_id=_numbered(task_id, number),
                meta=carried,
            )
        except TaskError as error:
            return partial(print_reply, error.reply, json=json, one_line=bool(each))
        return partial(_print_id, task.id, json)

    raise typer.Exit(
        run(
            _produce(
                send,
                url,
                capability,
                pairs or [],
                params,
                each,
                window,
                keyed=bool(key or task_id),
                waits=False,
            )
        )
    )


def _numbered(name: str | None, number: int | None) -> str | None:
    return f"{name}:{number}" if name and number else name


async def _save(saver: Saver, client: Client, reply: Reply) -> None:
    try:
        await saver.save(client, reply.result)
    except ReachError:
        err.print(f"The task has succeeded. To try its files again: reach task {reply.task_id} --save FOLDER")
        raise


def _print_id(task_id: str, json: bool) -> int:
    if json:
        print_json({"task_id": task_id})
    else:
        print(task_id, flush=True)
    return 0


async def _produce(
    send: Send,
    url: str | None,
    capability: str,
    pairs: list[str],
    source: str | None,
    each: Path | None,
    window: int,
    *,
    keyed: bool,
    waits: bool,
) -> int:
    from reach_mq.client.client import Client

    texts, common = parsing.split_pairs(pairs), parsing.from_option(source)
    if each and each.exists() and not each.is_file():
        raise ConfigError(
            f"--each reads {each} twice, to check it before sending, so it must be a regular file."
        )
    total = sum(1 for _ in parsing.from_lines(each)) if each else 0  # a bad line stops all before any is sent
    async with Client(url) as client:
        common |= parsing.typed(texts, await _input_schema(client, capability)) if texts else {}
        if not each:
            return (await send(client, common, None))()

        def send_line(item: tuple[int, dict[str, Any]]) -> Coroutine[Any, Any, Callable[[], int]]:
            return send(client, common | item[1], item[0])

        outcomes = windowed(send_line, enumerate(parsing.from_lines(each), 1), window, ordered=True)
        return await _send_all(outcomes, total, waits=waits, keyed=keyed)


async def _send_all(
    outcomes: AsyncIterator[Callable[[], int]], total: int, *, waits: bool, keyed: bool
) -> int:
    from rich.progress import MofNCompleteColumn, Progress

    worst = done = failed = 0
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    try:
        with Progress(
            *columns, console=err, disable=not err.is_terminal, redirect_stdout=sys.stdout.isatty()
        ) as bar:
            row = bar.add_task("tasks", total=total)
            async for report in outcomes:
                code = report()
                worst, done, failed = max(worst, code), done + 1, failed + bool(code)
                bar.advance(row)
    except (asyncio.CancelledError, KeyboardInterrupt):  # a first Ctrl-C, or a second
        err.print(_interrupted(done, failed, total, waits=waits, keyed=keyed), style="yellow")
        raise
    err.print(f"{total - failed} of {total} {'went well' if waits else 'were queued'}.")
    return worst


def _interrupted(done: int, failed: int, total: int, *, waits: bool, keyed: bool) -> str:
    if waits:
        of_which = f", of which {failed} failed" if failed else ""
        state = f"{done} of {total} are done{of_which}. Others were already sent, and may still run."
    else:
        state = f"{done - failed} of {total} were queued, and perhaps some more. They will still run."
    if keyed:
        return f"Interrupted: {state} Run the same command again to resume."
    return f"Interrupted: {state} Running it again repeats them all; only a run with --key can be resumed."


async def _input_schema(client: Client, name: str) -> dict[str, Any]:
    """From the store if it can be had, which is quick and needs no live worker."""
    from reach_mq.client.broker import BrokerBackend

    if isinstance(backend := client._backend, BrokerBackend):
        with suppress(ReachError):
            store = await backend.fabric.store()
            capability = (await store.entries("names")).get(name, name)
            if description := (await store.entries("capabilities")).get(capability):
                return dict(description["input_schema"])
    live = await client.discover()
    return next((c.input_schema for c in live if name in c.aliases or matches(name, c.name)), {})

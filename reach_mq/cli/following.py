"""What a command says while it waits for a task: the waits that open, and chunks as they come."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from reach_mq.cli.common import err, print_json, print_reply, printable
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.messages import Reply, TaskError, Wait

if TYPE_CHECKING:
    from reach_mq.client.backend import Tracker
    from reach_mq.client.client import Client

FIRST_LOOK, LONGEST_PAUSE = 1.0, 5.0


def _tell_of(wait: Wait) -> None:
    from reach_mq.cli.showing import wait_rows

    err.print("The task waits for a signal.", style="yellow")
    for name, text in wait_rows(wait):
        err.print(f"{name:<12}{printable(text)}")


@asynccontextmanager
async def telling_of_waits(tracker: Tracker) -> AsyncIterator[None]:
    """It asks now and then, because a call gets no updates, and none tell of a descendant's waits."""

    async def keep_looking() -> None:
        told: list[Wait] = []
        pause = FIRST_LOOK
        while True:
            await asyncio.sleep(pause)
            pause = min(pause * 1.25, LONGEST_PAUSE)
            with suppress(ReachError):  # a call needs no store, and has no record before it starts
                waits = await tracker.waits()
                for wait in waits:
                    if wait not in told:
                        _tell_of(wait)
                told = waits

    looking = asyncio.create_task(keep_looking())
    try:
        yield
    finally:
        looking.cancel()
        await asyncio.wait([looking])


async def call(
    client: Client, capability: str, params: dict[str, Any], *, require_agent: bool, **options: Any
) -> Reply:
    """As `Client.call`, which does not say the task's id before its end."""
    from reach_mq.client.requests import build_request

    backend = client._backend
    try:
        request = build_request(capability, params, limit=client._limit, **options)
    except TaskError as error:
        return error.reply
    async with telling_of_waits(backend.track(request.task_id)):
        return await backend.call(request, require_agent=require_agent)


async def stream(client: Client, capability: str, params: dict[str, Any], json: bool, **options: Any) -> int:
    """Gives the exit code."""
    printer = _JsonPrinter() if json else _TextPrinter()
    try:
        async for chunk in client.stream(
            capability, params, on_rewind=printer.rewind, on_wait=printer.wait, **options
        ):
            printer.chunk(chunk)
    except TaskError as error:
        printer.end_line()
        return print_reply(error.reply, json=json)
    printer.end_line()
    return 0


class _JsonPrinter:
    def chunk(self, data: Any) -> None:
        print_json({"kind": "chunk", "data": data})

    def rewind(self, standing: int) -> None:
        print_json({"kind": "rewind", "data": standing})

    def wait(self, wait: Wait) -> None:
        print_json({"kind": "wait", "data": wait})

    def end_line(self) -> None:
        pass


class _TextPrinter:
    def __init__(self) -> None:
        self._printed: list[str] = []
        self._within_line = False

    def chunk(self, data: Any) -> None:
        self._printed.append(data if isinstance(data, str) else to_json(data).decode() + "\n")
        self._write(self._printed[-1])

    def rewind(self, standing: int) -> None:
        """What is printed cannot be taken back, so the text begins again."""
        self.end_line()
        err.print("The task took back some of its output. It starts again with what stands.", style="yellow")
        del self._printed[standing:]
        self._write("".join(self._printed))

    def wait(self, wait: Wait) -> None:
        if sys.stdout.isatty():
            self.end_line()
        _tell_of(wait)

    def end_line(self) -> None:
        if self._within_line:
            self._write("\n")

    def _write(self, text: str) -> None:
        if text:
            print(text, end="", flush=True)
            self._within_line = not text.endswith("\n")

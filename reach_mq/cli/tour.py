"""The tasks of `reach demo`. All that it prints is read from their replies."""

from __future__ import annotations

import asyncio
from collections import Counter
from typing import Protocol

from reach_mq.admin import controls, dead
from reach_mq.cli.common import out
from reach_mq.client.client import Client
from reach_mq.client.task import Task
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.messages import Status
from reach_mq.settings import Settings

BACKLOG = 200
TIMEOUT = 120
ARTICLE = (
    "A queue holds tasks until a worker is free. The harbour was quiet that morning. "
    "When a worker dies, the queue gives its tasks to another worker. Somebody ordered tea. "
    "Urgent tasks leave the queue first."
)
MESSAGES = ["订单 A1002 的耳机坏了，我要退货", "How much is the kettle?", "Please refund order Z9999"]


class Workers(Protocol):
    """The process that runs the example agents."""

    @property
    def pid(self) -> int: ...
    async def start(self) -> None: ...
    async def kill(self) -> None: ...


async def tour(settings: Settings, workers: Workers) -> None:
    async with Client(settings.url) as client, FabricConnection(settings) as fabric:
        await _a_result(client)
        await _an_urgent_task(client, fabric)
        async with await asyncio.start_server(_Website().answer, "127.0.0.1", 0) as server:
            site = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
            await _a_retry(client, site)
            await _a_dead_letter(client, fabric, site)
        if await (await fabric.store()).upgraded():
            await _a_workflow(client)
            await _a_wait(client, workers)
        else:
            out.print("\n0.1.0 made this store. For the tour's durable tasks, first run: reach store upgrade")


def _heading(text: str) -> None:
    out.print(f"\n{text}", style="bold")


async def _a_result(client: Client) -> None:
    _heading("1. A result")
    reply = await client.call("text.summarize", {"text": ARTICLE, "sentences": 1}, timeout=TIMEOUT)
    out.print(f"   text.summarize → {reply.unwrap()['summary']} ({reply.agent}, {reply.runtime_ms:.1f} ms)")
    reply = await client.call("faq.search", {"query": "怎么开发票", "limit": 1}, timeout=TIMEOUT)
    out.print(f"   faq.search 怎么开发票 → {reply.unwrap()['articles'][0]['answer']}")


async def _an_urgent_task(client: Client, fabric: FabricConnection) -> None:
    _heading("2. An urgent task overtakes a backlog")
    name, params = "text.keywords", {"text": ARTICLE}
    await controls.set_paused(fabric, name, True)  # or the workers would keep up, and no backlog would form
    try:
        await fabric.directory.until(
            lambda: {i.state for i in fabric.directory.instances(name)} == {"paused"}, 10
        )
        backlog = await asyncio.gather(*(client.submit(name, params, priority=0) for _ in range(BACKLOG)))
        urgent = await client.submit(name, params, priority=9)
        finished: list[Task] = []

        async def follow(task: Task) -> None:
            (await task.result(TIMEOUT)).unwrap()
            finished.append(task)

        everything = asyncio.gather(*map(follow, [urgent, *backlog]))
    finally:
        await controls.set_paused(fabric, name, False)
    await everything
    place = finished.index(urgent) + 1
    out.print(
        f"   Sent last, after {BACKLOG} tasks of priority 0, the one of priority 9 finished in place {place}."
    )


async def _a_retry(client: Client, site: str) -> None:
    _heading("3. A retry that succeeds")
    reply = await client.call("web.read", {"url": f"{site}/busy"}, timeout=TIMEOUT)
    out.print(
        f"   web.read of a site that answers 503 at first → {reply.unwrap()!r}, on attempt {reply.attempts}"
    )


async def _a_dead_letter(client: Client, fabric: FabricConnection, site: str) -> None:
    _heading("4. A dead letter")
    reply = await client.call("web.read", {"url": f"{site}/missing"}, timeout=TIMEOUT)
    if not (letters := await dead.letters(fabric, capability="web.read", ids=[reply.task_id])):
        raise ReachError(
            "demo_failed", f"The task {reply.task_id} ended as {reply.status}, without a dead letter."
        )
    out.print(
        f"   web.read of a missing page → {reply.status}: {letters[0].error.message.partition(' for url')[0]}"
    )
    out.print(
        f"   It waits in {fabric.topology.dead_queue('web.read')}. See: reach dead show {reply.task_id}"
    )


async def _a_workflow(client: Client) -> None:
    _heading("5. Agents at an after-sales desk")
    for message in MESSAGES:
        reply = await client.call("desk.after_sales", {"message": message}, timeout=TIMEOUT)
        if reply.error and reply.error.code == "ORDER_NOT_FOUND":
            out.print(f"   {message} → {reply.error.code}")
        else:
            out.print(f"   {message} → {reply.unwrap()['answer']}")


async def _a_wait(client: Client, workers: Workers) -> None:
    _heading("6. A task that waits for a person, and outlives its worker")
    task = await client.submit("voucher.issue", {"yuan": 50}, expires=TIMEOUT)
    while (status := await task.status()) is not Status.WAITING:
        if status.ended:
            raise ReachError("demo_failed", f"The task {task.id} ended as {status}, without waiting.")
        await asyncio.sleep(0.1)
    (wait,) = await task.waits()
    out.print(f"   voucher.issue asks: {wait.question}")
    await workers.kill()
    out.print(f"   Its worker, process {workers.pid}, is killed. The task is still {await task.status()}.")
    await workers.start()
    await task.signal(wait.name, {"ok": True})
    voucher = (await task.result(TIMEOUT)).unwrap()
    out.print(f"   Approved, it goes on in process {workers.pid} → voucher {voucher['code']}")


class _Website:
    """Has one page, `/busy`, which is overloaded the first time."""

    def __init__(self) -> None:
        self._visits: Counter[bytes] = Counter()

    async def answer(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        path = (await reader.readuntil(b"\r\n\r\n")).split()[1]
        self._visits[path] += 1
        status = 404 if path != b"/busy" else 503 if self._visits[path] == 1 else 200
        writer.write(
            b"HTTP/1.0 %d -\r\nContent-Type: text/html\r\n\r\n<h1>Open</h1><p>from 9 to 5</p>" % status
        )
        writer.close()

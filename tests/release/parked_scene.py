"""Runs real tasks until they wait, are parked, are undone or come from a schedule, and keeps what the store holds."""

import psycopg

from reach_mq import Client, File, Status, Worker
from reach_mq.admin import schedules, tokens
from tests.release.contents import contents, parked_contents
from tests.release.desk import desk
from tests.support import eventually
from tests.support.waiting import has_status

META = {"tenant": "acme", "_pass": "made up"}
RECEIPT = {"receipt": File.from_bytes(b"250", "receipt.txt")}
# By task id: the status in which it is left, its capability, its params, and options.
TASKS = {
    "waiting": ("waiting", "refund", {"order": "A1"} | RECEIPT, {"idempotency_key": "A1", "meta": META}),
    "duplicate": ("queued", "refund", {"order": "A1"} | RECEIPT, {"idempotency_key": "A1", "meta": META}),
    "parent": ("waiting", "ticket", {"order": "A2"}, {}),
    "unknown": ("failed", "refund", {"order": "lost"}, {}),
    "undone": ("failed", "book", {"order": "quick"}, {"idempotency_key": "trip-1"}),
    "undoing": ("failed", "book", {"order": "slow"}, {}),
    "sleeping": ("waiting", "chat", {"room": "r1", "text": "first"}, {}),
    "second": ("queued", "chat", {"room": "r1", "text": "second"}, {}),
    "third": ("queued", "chat", {"room": "r1", "text": "third"}, {}),
}


async def play(store, dump):
    """Gives the store's dump, and what this release reads from it."""
    where = {"url": f"memory://parked-{store.partition(':')[0]}", "store": store, "namespace": "reach"}
    agent = desk(troubled=True)
    async with Worker(agent, **where), Client(**where) as client:
        fabric = client._backend.fabric
        secret = await tokens.create(fabric, "billing", allow=["desk.*"], meta={"tenant": "billing"})
        await eventually(lambda: any(what == "report" for what, _ in agent.ran))
        await schedules.set_paused(fabric, "often", True)
        for task_id, task in TASKS.items():
            await _submit(client, task_id, *task)
        await eventually(lambda: ("unbook flight", "quick") in agent.ran)
        await eventually(lambda: _nothing_has_a_message(fabric))
    if store.startswith("postgresql"):
        await _commit_and_die(where)
    async with Client(**where) as client:
        return dump(), {"token": secret, "contents": await parked_contents(client._backend.fabric)}


async def _submit(client, task_id, status, capability, params, options):
    task = await client.submit(f"desk.{capability}", params, task_id=task_id, reply=False, **options)
    if task_id == "unknown":
        await task.signal("approval", True)
    await eventually(lambda: has_status(task, Status(status)))


async def _nothing_has_a_message(fabric):
    records = (await contents(await fabric.store()))["records"].values()
    return all(record["reply"] or record.get("parking") for record in records)


async def _commit_and_die(where):
    """The client is gone before the commit, so the task stays in the outbox."""
    async with await psycopg.AsyncConnection.connect(where["store"]) as connection, Client(**where) as client:
        params = {"room": "r2", "text": "committed"}
        await client.submit("desk.chat", params, task_id="committed", reply=False, transaction=connection)

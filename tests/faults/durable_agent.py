"""The durable handlers of the chaos run. `durable_tasks.py` lists the kinds; `durable_audit.py` reads the notes."""

import asyncio
import secrets
import time
from contextlib import contextmanager

from reach_mq import Agent, Context, Fail, Retry, WaitTimeout
from tests.faults.journal import Journal

agent = Agent("chaos-durable", calls=["chaos.child", "chaos.undo"])
journal = Journal()

LONG_SLEEP = 1.2  # seconds; this suspends the task, so that what came before is replayed
BOOKINGS = 3


@contextmanager
def noted(what, **facts):
    """Note the beginning of a step or an undo, and how it ends. Gives an id that no other has."""
    facts["id"] = secrets.token_hex(8)
    journal.write(f"{what}_began", **facts)
    try:
        yield facts["id"]
    except BaseException as error:
        journal.write(f"{what}_ended", raised=type(error).__name__, **facts)
        raise
    journal.write(f"{what}_ended", raised=None, **facts)


class Script:
    """One run of a handler. Its notes go under `key`, which for a child is that of its parent."""

    def __init__(self, ctx, kind, seconds, key):
        self.ctx, self.kind, self.seconds, self.key = ctx, kind, seconds, key

    def note(self, event, **facts):
        journal.write(event, key=self.key, task=self.ctx.task_id, **facts)

    async def step(self, name, seconds=0.1, *, error=None, repeatable=True, instead_of=None):
        async def work() -> str:
            if instead_of:  # the handler has gone on from that failure, so it stands
                self.note("step_finished", step=instead_of, value=None)
            with noted("step", key=self.key, step=name, repeatable=repeatable) as value:
                await asyncio.sleep(seconds)
                if error:
                    raise error
                return value

        value = await self.ctx.step(name, work, repeatable=repeatable)
        self.note("step_finished", step=name, value=value)
        return value

    async def step_in_a_thread(self, name):
        def work() -> str:
            with noted("step", key=self.key, step=name, repeatable=True) as value:
                time.sleep(self.seconds)
                return value

        self.note("step_finished", step=name, value=await self.ctx.step(name, work))

    async def charge(self, name, **options):
        # The store marks the step a little before its function starts, and until a little after it ends.
        self.note("unrepeatable_entered")
        try:
            await self.step(name, self.seconds, repeatable=False, **options)
        finally:
            self.note("unrepeatable_left")


async def steps(script):
    await script.step("first", script.seconds)
    await asyncio.gather(script.step("left", script.seconds), script.step_in_a_thread("right"))
    await script.step("flaky", error=ConnectionError("As planned.") if script.ctx.attempt < 2 else None)


async def sleep(script):
    await script.step("before")
    await script.ctx.sleep("nap", script.seconds)
    await script.step("after")


async def pay(script):
    error = Fail("DECLINED", "As planned.") if script.kind in ("pay_declined", "pay_by_wallet") else None
    if script.kind == "pay_retried" and script.ctx.attempt < 3:
        error = Retry()
    await script.step("quote")
    try:
        await script.charge("card", error=error)
    except Fail:
        if script.kind == "pay_declined":
            raise
        await script.charge("wallet", instead_of="card")
    await script.ctx.sleep("clearing", LONG_SLEEP)


async def wait(script):
    await script.step("ask")
    try:
        data = await script.ctx.wait("answer", timeout=script.seconds if script.kind == "race" else None)
    except WaitTimeout:
        data = None
    script.note("wait_ended", data=data)
    await script.step("act")
    if script.kind == "race":  # a later run must find the same winner
        await script.ctx.sleep("nap", LONG_SLEEP)


async def parent(script):
    await script.step("before")
    reply = await script.ctx.call("chaos.child", {"parent": script.key, "seconds": script.seconds})
    script.note("step_finished", step="in the child", value=reply.unwrap())
    await script.ctx.sleep("nap", LONG_SLEEP)


async def book(script):
    for number in range(BOOKINGS):
        params = {"booking": script.key, "number": number, "kind": script.kind}
        await script.ctx.on_failure(f"part-{number}", "chaos.undo", params)
        script.note("undo_registered", number=number)
        await script.step(f"part-{number}", 0.2)
    if script.kind == "book_cancelled":
        await script.ctx.wait("never sent")
    await script.ctx.sleep("confirmation", script.seconds)
    if script.kind == "book_failed":
        raise Fail("SOLD_OUT", "As planned.")


SCRIPTS = {
    "steps": steps,
    "sleep": sleep,
    "pay": pay,
    "wait": wait,
    "race": wait,
    "parent": parent,
    "book": book,
}


@contextmanager
def running(ctx, kind):
    with journal.run(ctx, kind=kind) as run:
        try:
            yield run
        finally:
            if ctx.suspending:
                journal.write("suspended", task=ctx.task_id)


@agent.capability("chaos.durable", durable=True, concurrency=32, backoff=0.25, breaker=None)
async def durable(kind: str, seconds: float, ctx: Context) -> str:
    with running(ctx, kind) as run:
        await SCRIPTS[kind.partition("_")[0]](Script(ctx, kind, seconds, ctx.idempotency_key))
        return run


@agent.capability("chaos.child", durable=True, breaker=None)
async def child(parent: str, seconds: float, ctx: Context) -> str:
    with running(ctx, "child"):
        value = await Script(ctx, "child", seconds, parent).step("in the child")
        await ctx.sleep("nap", seconds)
        return value


@agent.capability("chaos.undo", backoff=0.25, breaker=None)
async def undo(booking: str, number: int, kind: str, ctx: Context) -> None:
    """The middle one fails for good or for once. Neither may stop the next, or let it begin too soon."""
    with journal.run(ctx, kind="undo"), noted("undo", key=booking, number=number, task=ctx.task_id):
        await asyncio.sleep(0.1)
        if number == 1 and kind == "book_failed":
            raise Fail("NO_REFUND", "As planned.")
        if number == 1 and ctx.attempt < 2:
            raise ConnectionError("As planned.")

"""Durable handlers in a process of their own, with a fake context, with files and on an old store."""

import asyncio
import os
from contextlib import suppress

import pytest

from reach_mq import Agent, Budget, ConfigError, Context, Fail, File, Status, SyncContext, WaitTimeout
from reach_mq.testing import Fabric, OutcomeUnknown, fake_context

DAY = 86400


def in_a_process(ctx: SyncContext, notes: str):
    def note(word):
        with open(notes, "a") as file:
            file.write(f"{word} ")
        ctx.emit(word)
        return os.getpid()

    first = ctx.step("first", note, "first")
    ctx.on_failure("first", "echo", {"n": 1})
    try:
        answer = ctx.wait("go", type=int)
    except asyncio.CancelledError:
        note(f"suspending={ctx.suspending}")
        raise
    (reply,) = ctx.join([ctx.submit("echo")])
    return [answer, reply.result, list(ctx.stream("echo", step="s")), first == os.getpid()]


def dies(ctx: SyncContext):
    ctx.step("pay", os._exit, 9, repeatable=False)


@pytest.mark.slow
async def test_an_isolated_handler_is_suspended_and_keeps_its_process(site, tmp_path):
    site.durable(isolate=True, concurrency=1)(in_a_process)
    site.durable("dies", isolate=True, concurrency=1)(dies)
    site.capability("echo")
    task = await site.submit("job", {"notes": str(tmp_path / "notes")})
    await site.suspended(task)
    await task.signal("go", 5)
    assert (await task.result(30)).result == [5, "echo", ["echo"], True]
    assert (tmp_path / "notes").read_text() == "first suspending=True "
    assert [update.step async for update in task.updates() if update.kind == "chunk"] == ["first"]
    assert (await site.run("dies")).error.code == "outcome_unknown"


async def refund(ctx: Context, amount: int):
    await ctx.on_failure("hold", "hold.release", {"amount": amount})
    held = await ctx.step("hold", lambda: amount)
    await ctx.sleep("cool off", DAY)
    if not await ctx.wait("approval", type=bool, timeout=DAY, question=f"Refund {held}?"):
        raise Fail("DECLINED")
    replies = await ctx.join([await ctx.submit("pay")])
    return [replies[0].result, [chunk async for chunk in ctx.stream("pay", step="again")]]


async def test_a_fake_context_runs_steps_and_shows_the_rest():
    ctx = fake_context(signals={"approval": True}, stubs={"pay": "paid"})
    assert await refund(ctx, 5) == ["paid", ["paid"]]
    assert (ctx.steps, ctx.sleeps, ctx.waits) == (
        {"hold": 5},
        [("cool off", DAY)],
        [("approval", "Refund 5?")],
    )
    assert ctx.undos == [("hold.release", {"amount": 5})]
    with pytest.raises(WaitTimeout):
        await refund(fake_context(), 5)


def test_a_fake_sync_context_refuses_what_a_worker_would():
    ctx = fake_context(sync=True, stubs={"pay": "paid"})
    assert ctx.step("one", lambda: 1) == 1
    assert [reply.result for reply in ctx.map("pay", [{}, {}])] == ["paid", "paid"]
    with pytest.raises(ConfigError, match="put the index in the name"):
        ctx.step("one", lambda: 1)
    with pytest.raises(Exception, match="before or after the step"):
        ctx.step("two", ctx.sleep, "nap", 1)
    with pytest.raises(ConfigError, match="signals="):
        ctx.wait("approval")


async def test_a_parked_task_renews_its_files(monkeypatch):
    renewed = []

    async def renew_files(reference, storage):
        renewed.append(reference["name"])

    agent = Agent("desk", calls=["*"])

    def large(name):
        return File.from_bytes(os.urandom(300_000), name=name)

    @agent.capability("shred")
    async def shred(document: File) -> None: ...

    @agent.capability("review", durable=True)
    async def review(ctx: Context, document: File) -> None:
        await ctx.step("draft", large, "in a step", type=File)
        await ctx.on_failure("draft", "shred", {"document": large("in an undo")})
        await ctx.wait("approval")

    async with Fabric(agent, clock="manual") as fabric:
        task = await fabric.client.submit("review", {"document": large("in the params")})
        await task.signal("notes", large("in a signal"))
        await fabric.advance(1)
        monkeypatch.setattr("reach_mq.files.sending.renew_files", renew_files)
        await fabric.advance(fabric._settings.files_ttl / 2)
        assert await task.status() is Status.WAITING
    assert set(renewed) == {"in the params", "in a step", "in an undo", "in a signal"}


async def test_a_fake_context_stops_at_an_unknown_outcome():
    def charge():
        raise ConnectionError

    with pytest.raises(OutcomeUnknown, match="charge"), suppress(Exception):
        await fake_context().step("charge", charge, repeatable=False)
    with pytest.raises(OutcomeUnknown), suppress(Exception):
        async with asyncio.timeout(0):
            await fake_context().step("charge", asyncio.Event().wait, repeatable=False)


async def test_a_fake_context_frees_and_refuses_the_names_that_a_worker_does():
    async def outer():
        tries.append(await ctx.step("inner", lambda: len(tries)))
        await ctx.on_failure("inner", "release", {})
        if len(tries) == 1:
            raise Fail("DECLINED")

    ctx, tries = fake_context(meta={"tenant": "acme"}, stubs={"child": 1}), []
    with pytest.raises(Fail):
        await ctx.step("outer", outer)
    await ctx.step("outer", outer)
    await ctx.on_failure("outer", "release", {})
    with pytest.raises(ConfigError, match="put the index in the name"):
        await ctx.on_failure("outer", "release", {})
    assert (await ctx.call("child", meta={"tenant": "other"})).error.code == "forbidden"


async def test_a_stub_can_be_durable():
    async def ask(ctx: Context):
        return await ctx.wait("go")

    async with Fabric() as fabric:
        fabric.stub("ask", ask, durable=True)
        task = await fabric.client.submit("ask")
        await task.signal("go", 7)
        assert (await task.result(30)).result == 7


async def test_a_question_with_a_large_file_is_refused():
    with pytest.raises(ConfigError, match="too large"):
        await fake_context().wait("go", question={"invoice": File.from_bytes(b"x" * 100_000)})


async def test_a_worker_with_a_group_a_schedule_or_a_budget_refuses_a_store_that_0_1_0_may_share(site):
    async def plain(tenant: str = ""): ...

    async def spends(ctx: Context):
        async with ctx.spend(Budget(ctx.meta["tenant"], requests="1/s")):
            pass

    agents = {feature: Agent(feature) for feature in ("groups", "schedules", "budgets")}
    agents["groups"].capability("a", group_by="tenant")(plain)
    agents["schedules"].schedule("a", every=60)
    agents["budgets"].capability("a")(spends)
    await (await site.client._backend.fabric.store()).put("meta", "schema", 1)
    for feature, agent in agents.items():
        with pytest.raises(ConfigError, match=f"(?i){feature}.*reach store upgrade"):
            await site.start(agent)


async def test_a_durable_worker_refuses_a_store_that_0_1_0_may_share(site):
    @site.durable()
    async def job(): ...

    store = await site.client._backend.fabric.store()
    await store.put("meta", "schema", 1)
    with pytest.raises(ConfigError, match=r"`job` is durable.*reach store upgrade"):
        await site.start()

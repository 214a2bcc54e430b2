"""Waits, signals and sleeps, and the suspension that they lead to."""

import asyncio
import contextlib

import pytest
from pydantic import BaseModel, field_validator

from reach_mq import Agent, Context, ReachError, Retry, Status, SyncContext, WaitTimeout
from reach_mq.fabric import parked
from reach_mq.store import parking
from reach_mq.testing import Fabric
from tests.support import eventually

DAY = 86400


class Verdict(BaseModel):
    ok: bool


class Even(BaseModel):
    n: int

    @field_validator("n")
    @classmethod
    def _is_even(cls, n):
        if n % 2:
            raise ValueError("it is odd")
        return n


def approves(site, **wait):
    @site.durable(concurrency=2)
    async def job(ctx: Context):
        await ctx.step("read", site.effect("read"))
        try:
            return (await ctx.wait("approval", type=Verdict, question="Pay?", **wait)).ok
        except WaitTimeout:
            return await ctx.wait("second chance")


async def refusal(signal):
    with pytest.raises(ReachError) as caught:
        await signal
    return caught.value.code


async def test_waiting_tasks_hold_no_slot_and_outlive_their_worker(site):
    approves(site)
    tasks = [await site.submit() for _ in range(5)]
    for task in tasks:
        await site.suspended(task)
    assert await site.store.parked("job") == 5
    (wait,) = await tasks[0].waits()
    assert (wait.task_id, wait.name, wait.question, wait.until) == (tasks[0].id, "approval", "Pay?", None)
    assert wait.schema == Verdict.model_json_schema()
    await site.stop()
    await tasks[0].signal("approval", {"ok": False})
    await site.start()
    for task in tasks[1:]:
        await task.signal("approval", Verdict(ok=True))
    replies = [await task.result(30) for task in tasks]
    assert [(reply.result, reply.attempts) for reply in replies] == [(False, 1)] + [(True, 1)] * 4
    assert (len(site.did), await site.store.parked("job"), await site.store.marks(9)) == (5, 0, [])


async def test_a_caller_that_waits_gets_its_reply(site):
    approves(site)
    await site.start()
    asked = []

    def answer(wait):
        asked.append(asyncio.create_task(later(site.client.task(wait.task_id))))

    async def later(task):
        await site.suspended(task)
        await task.signal("approval", {"ok": True})

    assert [chunk async for chunk in site.client.stream("job", on_wait=answer)] == [True]
    assert len(asked) == 1


async def test_a_name_is_answered_once(site):
    @site.durable()
    async def job(ctx: Context):
        return [await ctx.wait("first"), await ctx.wait("early")]

    task = await site.submit()
    await task.signal("early", {"a": 1, "b": 2})
    await task.signal("early", {"b": 2, "a": 1})
    assert await refusal(task.signal("early", 3)) == "already_answered"
    await task.signal("first")
    assert (await task.result(30)).result == [None, {"a": 1, "b": 2}]
    await task.signal("first")
    assert await refusal(task.signal("other")) == "task_ended"


async def test_a_timeout_stands(site):
    approves(site, timeout=0.3)
    task = await site.submit()
    await site.suspended(task, "signal second chance")
    assert await refusal(task.signal("approval", {"ok": True})) == "wait_timeout"
    assert [wait.name for wait in await task.waits()] == ["second chance"]
    await task.signal("second chance", "late")
    assert (await task.result(30)).result == "late"
    assert await refusal(task.signal("approval", {"ok": True})) == "wait_timeout"


@pytest.mark.parametrize("unfit", [{"n": "many"}, {"n": 3}], ids=["by schema", "by validator"])
async def test_data_that_does_not_fit_is_refused_or_discarded_and_the_wait_goes_on(site, unfit):
    @site.durable()
    async def job(ctx: Context):
        await ctx.wait("go")
        return (await ctx.wait("number", type=Even)).n

    task = await site.submit()
    await task.signal("number", unfit)
    await task.signal("go")
    await site.suspended(task, "signal number")
    assert await refusal(task.signal("number", unfit)) == "invalid_params"
    await task.signal("number", {"n": 4})
    assert (await task.result(30)).result == 4


async def test_a_waiting_task_can_be_cancelled_and_ends_at_its_deadline(site):
    approves(site)
    cancelled, overdue = await site.submit(), await site.submit(expires=1)
    await site.suspended(cancelled)
    assert await site.client.task(cancelled.id).cancel() is Status.CANCELLED
    assert (await cancelled.result(30)).status is Status.CANCELLED
    assert "waiting for signal approval" in (await overdue.result(30)).error.message

    async def nothing_is_left():
        return not await site.store.parked("job") and not await site.store.marks(1)

    await eventually(nothing_is_left)


async def test_a_task_with_the_same_key_is_parked_behind_and_passes_its_signals_on(site):
    approves(site)
    first = await site.submit(idempotency_key="k")
    await site.suspended(first)
    second = await site.submit(idempotency_key="k")
    assert [wait.task_id for wait in await eventually(second.waits)] == [first.id]
    await second.signal("approval", {"ok": True})
    assert [(await task.result(30)).replayed for task in (first, second)] == [False, True]
    assert site.did == ["read"]


async def _gathered(ctx):
    return await asyncio.gather(ctx.wait("a"), ctx.wait("b"), return_exceptions=True)


async def _grouped(ctx):
    async with asyncio.TaskGroup() as group:
        branches = [group.create_task(ctx.wait(name)) for name in "ab"]
    return [branch.result() for branch in branches]


async def _stubborn(ctx):
    answers = []
    for name in "ab":
        try:
            answers.append(await ctx.wait(name))
        except BaseException:
            answers.append("gave up")
    return answers


async def _waited(ctx):
    branches = [asyncio.create_task(ctx.wait(name)) for name in "ab"]
    await asyncio.wait(branches)
    return [branch.result() for branch in branches]


@pytest.mark.parametrize("program", [_gathered, _grouped, _stubborn, _waited])
async def test_whatever_a_handler_does_about_its_suspension_changes_nothing(site, program):
    ends = []

    @site.agent.around
    async def hook(ctx):
        try:
            yield
        finally:
            ends.append((ctx.suspending, ctx.cancelled))

    @site.durable()
    async def job(ctx: Context):
        return await program(ctx)

    task = await site.submit()
    for name in "ab":
        await site.suspended(task, f"signal {name}")
        await task.signal(name, name)
    reply = await task.result(30)
    assert (reply.result, reply.attempts) == (["a", "b"], 1)
    assert ends == [(True, False), (True, False), (False, False)]


async def test_a_def_handler_sees_a_cancelled_error(site):
    @site.durable()
    def job(ctx: SyncContext):
        try:
            return ctx.wait("go")
        except Exception:
            site.did.append("swallowed")
        except asyncio.CancelledError:
            site.did.append(ctx.suspending)
            raise

    task = await site.submit()
    await site.suspended(task)
    await task.signal("go", 1)
    assert ((await task.result(30)).result, site.did) == (1, [True])


@pytest.mark.parametrize("in_step", [True, False])
async def test_a_handler_with_a_branch_at_work_is_not_suspended(site, in_step):
    async def work():
        await asyncio.sleep(0.4)
        site.did.append("worked")

    @site.durable(concurrency=1)
    async def job(ctx: Context):
        await asyncio.gather(ctx.wait("go"), ctx.step("work", work) if in_step else work())

    await site.suspended(await site.submit())
    assert site.did == ["worked"]


async def test_a_signal_reaches_a_run_that_is_busy_elsewhere(site):
    @site.durable()
    async def job(ctx: Context):
        stop = asyncio.create_task(ctx.wait("stop"))
        while not stop.done():
            await asyncio.sleep(0.01)
        return stop.result()

    task = await site.submit()
    await eventually(task.waits)
    await task.signal("stop", "now")
    assert (await task.result(30)).result == "now"


async def test_a_wait_that_the_handler_has_left_is_no_longer_listed(site):
    @site.durable()
    async def job(ctx: Context):
        branches = [asyncio.create_task(ctx.wait(name)) for name in ("yes", "no")]
        _, pending = await asyncio.wait(branches, return_when=asyncio.FIRST_COMPLETED)
        for branch in pending:
            branch.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await branch
        await ctx.wait("next")

    task = await site.submit()
    await site.suspended(task)
    await task.signal("yes")
    await site.suspended(task, "signal next")
    assert [wait.name for wait in await task.waits()] == ["next"]


async def test_short_sleeps_never_add_up_to_the_timeout(site):
    @site.durable(timeout=0.5, retries=0)
    async def job(ctx: Context):
        for n in range(25):
            await ctx.sleep(f"nap-{n}", 0.04)

    assert (await site.run()).ok


async def test_a_task_suspended_under_one_version_ends_under_the_next(site):
    old, new = Agent("desk", "1"), Agent("desk", "2")

    @site.durable(agent=old)
    async def first(ctx: Context):
        await ctx.step("read", site.effect("read", "as read by 1"))
        await ctx.wait("approval")

    @site.durable(agent=new)
    async def second(ctx: Context):
        checked = await ctx.step("check", site.effect("check"))
        read = await ctx.step("read", site.effect("read again"))
        return [checked, read, await ctx.wait("approval")]

    await site.start(old)
    task = await site.submit()
    await site.suspended(task)
    await site.stop()
    await site.start(new)
    await task.signal("approval", "ok")
    reply = await task.result(30)
    assert (reply.result, reply.agent, site.did) == (
        ["check", "as read by 1", "ok"],
        "desk@2",
        ["read", "check"],
    )


async def test_three_days_pass_on_the_manual_clock():
    agent, did = Agent("desk"), []

    @agent.capability("remind", durable=True)
    async def remind(ctx: Context):
        await ctx.sleep("a day", DAY)
        await ctx.step("remind", did.append, "reminded")
        await ctx.wait("answer", timeout=2 * DAY)

    async with Fabric(agent, clock="manual") as fabric:
        task = await fabric.client.submit("remind")
        await fabric.advance(DAY - 1)
        assert (await task.status(), did) == (Status.WAITING, [])
        await fabric.advance(2 * DAY)
        assert (await task.status(), did) == (Status.WAITING, ["reminded"])
        await fabric.advance(1)
        assert await task.status() is Status.FAILED
        assert (await task.result()).error.code == "wait_timeout"


async def test_a_plain_fabric_skips_sleeps():
    agent = Agent("desk")

    @agent.capability("nap", durable=True)
    async def nap(ctx: Context):
        await ctx.sleep("long", 30 * DAY)

    async with Fabric(agent) as fabric:
        assert (await fabric.client.call("nap", timeout=20)).ok


async def test_a_call_that_times_out_names_the_wait(site):
    approves(site)
    reply = await (await site.start()).call("job", timeout=1.5)
    assert reply.status is Status.TIMEOUT and "signal approval" in reply.error.message


async def test_a_fabric_runs_a_workflow_file(tmp_path):
    file = tmp_path / "ask.yaml"
    file.write_text("workflow: ask\nnodes:\n  - {node_id: boss, wait: approval}\n")
    async with Fabric(file) as fabric:
        task = await fabric.client.submit("ask")
        await task.signal("approval", "yes")
        assert "yes" in str((await task.result(30)).unwrap())


async def test_a_message_that_is_delivered_and_then_lost_unconfirmed_is_sent_again(site, monkeypatch):
    """As when the broker is killed between delivering a message and writing it to disk."""
    monkeypatch.setattr(parking, "RELAY_TIMEOUT", 0.3)
    resumed = asyncio.Event()

    @site.durable()
    async def job(ctx: Context):
        await ctx.wait("go")
        if not resumed.is_set():
            (delivery,) = site.workers[0].intakes[0].executions.values()
            delivery.ack()  # so that it never comes again
            resumed.set()
            raise Retry

    task = await site.submit()
    await site.suspended(task)
    publisher = site.client._backend.fabric.publisher
    forward = publisher.forward

    async def never_confirmed(*arguments, **options):
        await forward(*arguments, **options)
        await resumed.wait()
        raise asyncio.CancelledError

    monkeypatch.setattr(publisher, "forward", never_confirmed)
    await task.signal("go")
    assert (await task.result(20)).ok


async def test_parked_tasks_cost_no_polling(site, monkeypatch):
    monkeypatch.setattr(parked, "SWEEP_INTERVAL", 0.01)

    @site.durable()
    async def job(ctx: Context, sleeps: bool):
        await (ctx.sleep("nap", DAY) if sleeps else ctx.wait("go"))

    tasks = [await site.submit(params={"sleeps": sleeps}) for sleeps in (True, False)]
    for task in tasks:
        await site.suspended(task)
    asked = []

    def watch(name):
        method = getattr(type(site.store), name)

        def watched(store, *arguments, **options):
            asked.append((name, repr(arguments)))
            return method(store, *arguments, **options)

        monkeypatch.setattr(type(site.store), name, watched)

    async def untouched_for_many_sweeps():
        asked.clear()
        await eventually(lambda: sum(name == "marks" for name, _ in asked) > 120)
        return not [arguments for _, arguments in asked if any(task.id in arguments for task in tasks)]

    for name in ("marks", "change", "records", "journal", "updates"):
        watch(name)
    await eventually(untouched_for_many_sweeps)
    await tasks[1].signal("go")
    assert any(tasks[1].id in arguments for _, arguments in asked)

"""Groups, where they meet durable families, pools, files and copies of a message."""

import asyncio

import pytest

from reach_mq import Agent, Context, Fail, Status
from reach_mq.protocol.messages import Request
from reach_mq.store import parking, rules, settling
from reach_mq.store.base import Store
from reach_mq.store.parts import Envelope
from reach_mq.store.records import ClaimRequest, Suspend
from reach_mq.store.redis_ledger import RedisLedger
from reach_mq.store.sqlite_tables import Tables
from reach_mq.testing import Fabric
from reach_mq.transport.memory import MemoryTransport
from reach_mq.worker.janitor import Janitor
from tests.sharing.test_groups import Chat, ended, nothing_is_left, paused_chat
from tests.support import eventually


def family(first):
    """Task 0 of `chat` does `first`. Task 1 sleeps for a minute, and so keeps its place."""
    agent = Agent("a", calls=["*"])
    agent.done = []

    @agent.capability("ask", durable=True)
    async def ask(ctx: Context, after: int = 0, name: str = "answer"):
        await ctx.sleep("before", after)
        await ctx.wait(name)

    @agent.capability("relay", durable=True)
    async def relay(ctx: Context, after: int):
        await ctx.sleep("before", after)
        await ctx.join([await ctx.submit("chat", {"n": 5, "room": "a"})])

    @agent.capability("chat", durable=True, group_by="room")
    async def chat(ctx: Context, n: int, room: str):
        if n == 0:
            await first(ctx)
        elif n == 1:
            await ctx.sleep("long", 60)
        await ctx.step("end", agent.done.append, n)

    return agent


async def say(fabric, n):
    task = await fabric.client.submit("chat", {"n": n, "room": "a"})
    await fabric.advance(0)
    return task


async def test_a_descendant_that_lines_up_while_its_ancestor_is_aside_may_still_pass_it():
    async def first(ctx):
        child = await ctx.submit("relay", {"after": 10})
        await ctx.wait("go")
        await ctx.join([child])

    async with Fabric(agent := family(first), clock="manual") as fabric:
        ancestor, _ = await say(fabric, 0), await say(fabric, 1)
        await fabric.advance(20)
        await ancestor.signal("go")
        await fabric.advance(60)
        assert agent.done == [1, 5, 0]


async def test_a_wait_that_opens_while_the_ancestor_is_aside_does_not_block_the_group():
    async def first(ctx):
        child = await ctx.submit("ask", {"after": 10})
        await ctx.wait("go")
        await ctx.join([child])

    async with Fabric(agent := family(first), clock="manual") as fabric:
        ancestor = await say(fabric, 0)
        await fabric.advance(20)
        await ancestor.signal("go")
        await fabric.advance(1)
        await say(fabric, 2)
        assert agent.done == [2]


async def test_the_oldest_of_many_open_waits_still_lets_later_tasks_pass():
    async def first(ctx):
        asks = [{"after": min(n, 1), "name": f"answer{n}"} for n in range(22)]
        await ctx.join([await ctx.submit("ask", each) for each in asks])
        await ctx.join([await ctx.submit("ask")])

    async with Fabric(agent := family(first), clock="manual") as fabric:
        ancestor = await say(fabric, 0)
        await fabric.advance(2)
        for wait in await ancestor.waits():
            if wait.name != "answer0":
                await fabric.client.task(wait.task_id).signal(wait.name)
        await fabric.advance(1)
        await say(fabric, 2)
        assert agent.done == [2]


@pytest.mark.parametrize(
    "asks_after", [0, 300, 605], ids=["before its end", "after that", "after the replay"]
)
async def test_a_replay_gives_way_for_the_open_wait_of_a_child_that_it_takes_over(asks_after):
    async def first(ctx):
        child = await ctx.submit("ask", {"after": asks_after})
        await ctx.sleep("until it asks", 5)
        if ctx.task_id == "original":
            raise RuntimeError("It broke.")
        await ctx.join([child])

    async with Fabric(agent := family(first), clock="manual") as fabric:
        for task_id in ("original", "again"):
            await fabric.client.submit("chat", {"n": 0, "room": "a"}, task_id=task_id, idempotency_key="k")
            await fabric.advance(600)
        assert await fabric.client.task("again").status() is Status.WAITING
        await say(fabric, 2)
        assert agent.done == [2]


async def test_a_stray_copy_does_not_take_a_task_out_of_its_line(site):
    """Its handler has not stopped since it was suspended, so the copy cannot claim it either."""
    chat = Chat(site)
    await site.start()
    store, worker = site.store, site.workers[0]
    request = Request(task_id="slow", capability="chat", params={"n": 9, "room": "a"})
    grouping = worker.intakes[0].capability.grouping

    def claim(token):
        asked = ClaimRequest(worker.lease.owner, token, "site", "site", durable=True, grouping=grouping)
        return store.claim(request, asked)

    claimed, suspension = await claim("first"), Suspend(envelope=Envelope(request=request), asks=True)
    await store.release(claimed, suspension, lingering=True)
    (head,) = await chat.behind_a_held_one(0)

    def wake(ledger):
        if record := ledger.record("slow"):
            parking.tell(ledger, record)

    await store.change(wake)
    await eventually(lambda: store.parked_for("chat", "group"))
    await asyncio.gather(store.change(wake), claim("copy"))
    chat.held[0].set()
    await ended([head])
    await store.release(claimed, suspension)
    await eventually(lambda: 9 in chat.began["a"])
    await ended([site.client.task("slow")])
    await nothing_is_left(site)


async def test_a_backlog_does_not_go_through_the_lane_of_a_pool_that_has_gone(site, monkeypatch):
    async def leave_lanes_alone(_):
        """It would move the tasks on, but only one a second, since the next is sent when that has ended."""

    monkeypatch.setattr(Janitor, "sweep", leave_lanes_alone)
    old, new = Chat(site, Agent("site", "1")), Chat(site, Agent("site", "2"))
    await site.start(old.agent)
    old.hold(0)
    tasks = [await old.say(n, agent="site") for n in range(4)]
    await eventually(lambda: old.began["a"])
    await site.start(new.agent)
    leaving = asyncio.ensure_future(site.workers.pop(0).__aexit__())
    pools = site.workers[0].fabric.directory.providers["chat"].pools
    await eventually(lambda: "site@1" not in pools or not pools["site@1"].reads_lane)
    old.held[0].set()
    await leaving
    await eventually(lambda: new.began["a"] == [1, 2, 3])
    assert set(await ended(tasks)) == {Status.SUCCEEDED}


async def test_an_empty_name_is_a_group_like_any_other(site):
    chat = Chat(site)
    tasks = await chat.behind_a_held_one(0)
    assert await ended([await chat.say(n, "") for n in (1, 2, 3)]) == [Status.SUCCEEDED] * 3
    assert (chat.began[""], chat.most[""]) == ([1, 2, 3], 1)
    chat.held[0].set()
    await ended(tasks)


async def test_a_group_keeps_its_order_when_every_rule_is_repeated(site, monkeypatch):
    """So it is when Redis has written, and its answer is lost."""
    chat = Chat(site)
    monkeypatch.setattr(parking, "RELAY_TIMEOUT", 0.2)
    await site.start()
    for store in (site.store, site.workers[0].store):

        async def twice(changes, durable, commit=store._commit):
            await commit(changes, durable=durable)
            return await commit(changes, durable=durable)

        monkeypatch.setattr(store, "_commit", twice)
    tasks = await chat.behind_a_held_one(0)
    tasks += [await chat.say(n, fails=n == 2) for n in range(1, 5)]
    await tasks[3].cancel()
    assert await site.store.parked_for("chat", "group") == 3
    monkeypatch.delattr(site.workers[0].store, "_commit")  # a relay that never gets an answer sends nothing
    chat.held[0].set()
    await ended(tasks)
    assert (chat.began["a"], chat.most["a"]) == ([0, 1, 2, 2, 4], 1)


async def test_a_head_that_fails_lets_the_next_go_and_its_replay_joins_the_end(site):
    may_end = asyncio.Event()

    @site.agent.capability("chat", group_by="room")
    async def chat(ctx: Context, n: int, room: str):
        site.did.append(n)
        if ctx.task_id == "t0":
            raise Fail("NO")
        await may_end.wait()

    tasks = [await site.submit("chat", {"n": n, "room": "a"}, task_id=f"t{n}") for n in range(3)]
    await eventually(lambda: 1 in site.did)
    original = Request(capability="chat", params={"n": 0, "room": "a"})
    replay, publisher = (
        settling.replay_of(original, "t0", await site.store.now()),
        site.workers[0].fabric.publisher,
    )
    await site.store.enqueue(replay)
    await publisher.send(publisher.message_for(replay))

    async def has_joined():
        return await site.store.parked_for("chat", "group") == 2

    await eventually(has_joined)
    may_end.set()
    await ended([*tasks, site.client.task(replay.task_id)])
    assert site.did == [0, 1, 2, 0]
    await nothing_is_left(site)


async def test_the_files_of_a_settled_task_are_kept_while_its_replay_is_in_line(site, monkeypatch):
    may_end = asyncio.Event()

    @site.durable("chat", group_by="room")
    async def chat(ctx: Context, n: int, room: str):
        if n == 0:
            await ctx.step("pay", site.effect("pay", TimeoutError()), repeatable=False)
        await may_end.wait()

    await site.start()
    monkeypatch.setattr(type(site.workers[0].fabric.parked), "renew_in", 3600)
    tasks = [await site.submit("chat", {"n": n, "room": "a"}) for n in range(2)]
    assert (await tasks[0].result(30)).error.code == "outcome_unknown"
    replay = await site.store.record((await site.settle(tasks[0].id, "paid")).new_task_id)
    assert parking.why_parked(replay) == "group"
    assert parking.next_look(replay) == pytest.approx(await site.store.now() + 3600, abs=60)
    may_end.set()


async def test_a_task_without_these_features_costs_three_writes_and_two_messages(site, monkeypatch):
    Chat(site)
    site.capability("plain")
    site.agent.schedule("plain", cron="@yearly")
    await site.run("plain")
    applied, extras, sent = [], [], []
    change, publish = Store.change, MemoryTransport.publish

    def noting_change(store, rule, *arguments, durable=False):
        if "only" in repr(arguments) or durable:
            applied.append((rule, durable))
        return change(store, rule, *arguments, durable=durable)

    def noting_publish(transport, message):
        if message.correlation_id == "only" or message.routing_key == site.client._backend.inbox.queue:
            sent.append(message.routing_key)
        return publish(transport, message)

    monkeypatch.setattr(Store, "change", noting_change)
    monkeypatch.setattr(MemoryTransport, "publish", noting_publish)
    for ledger in (Tables, RedisLedger):
        for write in ("put_row", "line_up", "mark", "keep_envelope", "list_parked"):
            monkeypatch.setattr(ledger, write, lambda *_, write=write: extras.append(write))
    assert (await site.run("plain", task_id="only")).ok
    await eventually(lambda: not any(intake.executions for intake in site.workers[0].intakes))
    assert applied == [(rules.submit, False), (rules.claim, False), (rules.release, False)]
    assert (extras, sent) == ([], ["plain", site.client._backend.inbox.queue])


async def test_a_head_that_an_agent_without_a_store_has_taken_is_not_sent_for_ever():
    async with paused_chat() as (fabric, worker):
        ours = next(iter(worker.fabric.directory.heard.values())).heartbeat
        worker.fabric.directory.hear(ours.model_copy(update={"instance": "foreign", "store": None}))
        tasks = [await fabric.client.submit("chat", {"order": None, "room": "a"}) for _ in range(2)]
        taken = []
        for seconds in (0, 10, 20, 40, 80):
            await fabric.advance(seconds)
            while delivery := await worker.fabric.transport.pull(worker.fabric.topology.shared_queue("chat")):
                taken.append(delivery.message.correlation_id)
                delivery.ack()
    assert taken == [task.id for task in tasks]


@pytest.mark.parametrize("asks_after", [0, 30])
async def test_a_child_behind_the_key_of_a_task_that_waits_for_a_person_counts_as_waiting(asks_after):
    params, key = {"after": asks_after}, {"idempotency_key": "k"}

    async with Fabric(agent := family(lambda ctx: ctx.call("ask", params, **key)), clock="manual") as fabric:
        await fabric.client.submit("ask", params, **key)
        await fabric.advance(0)
        await say(fabric, 0)
        await say(fabric, 2)
        await fabric.advance(60)
        assert agent.done == [2]

"""Groups: order, limits, and all that could block one for good."""

import asyncio
from collections import Counter, defaultdict
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest
from pydantic import BaseModel

from reach_mq import Agent, ConfigError, Context, Retry, Status
from reach_mq.fabric import backlogs
from reach_mq.fabric.parked import ParkedRelay
from reach_mq.protocol.messages import Request
from reach_mq.store import groups, parking
from reach_mq.store.parts import Grouping
from reach_mq.testing import Fabric
from reach_mq.topology import Topology
from tests.support import eventually


class Chat:
    """A message runs until it is let go, if it is among the `held`."""

    def __init__(self, site, agent=None, **options):
        self.site, self.began, self.running, self.most = site, defaultdict(list), Counter(), Counter()
        self.held = defaultdict(asyncio.Event)
        self.agent = agent or site.agent

        @self.agent.capability("chat", **{"group_by": "room", "backoff": 0, **options})
        async def chat(ctx: Context, n: int, room: int | str | None = None, fails: int = 0):
            self.began[room].append(n)
            self.running[room] += 1
            self.most[room] = max(self.most[room], self.running[room])
            try:
                await (self.held[n].wait() if n in self.held else asyncio.sleep(0.002))
            finally:
                self.running[room] -= 1
            if ctx.attempt <= fails:
                raise Retry

    def hold(self, *numbers):
        for n in numbers:
            self.held[n].clear()

    async def say(self, n, room="a", fails=0, **options):
        return await self.site.submit("chat", {"n": n, "room": room, "fails": fails}, **options)

    async def behind_a_held_one(self, count):
        self.hold(0)
        tasks = [await self.say(n) for n in range(count + 1)]
        await eventually(lambda: self.began["a"])
        return tasks


async def ended(tasks):
    return [(await task.result(30)).status for task in tasks]


async def nothing_is_left(site, capability="chat"):
    async def is_clean():
        store = site.store
        left = await store.rows(groups.table_of(capability)), await store.line(groups.held_up(capability), 1)
        return left == ([{}], []) and not await store.parked(capability) and not await store.marks(1)

    await eventually(is_clean)


@pytest.fixture
def quick_checks(monkeypatch):
    monkeypatch.setattr(parking, "FIRST_CHECK", 0.3)


async def test_a_conversation_keeps_its_order_on_two_workers_and_through_retries(site):
    chat = Chat(site)
    await site.start()
    await site.start()
    tasks = [await chat.say(n, room, fails=n == 3) for n in range(8) for room in "abc"]
    assert set(await ended(tasks)) == {Status.SUCCEEDED}
    assert chat.began == {room: [0, 1, 2, 3, 3, 4, 5, 6, 7] for room in "abc"}
    assert set(chat.most.values()) == {1}
    assert [await site.store.envelope(task.id) for task in tasks] == [None] * 24
    await nothing_is_left(site)


async def test_calls_keep_their_order_too(site):
    chat = Chat(site)
    client = await site.start()
    replies = [reply async for reply in client.map("chat", [{"n": n, "room": "a"} for n in range(30)])]
    assert all(reply.ok for reply in replies)
    assert chat.began["a"] == list(range(30))


async def test_a_large_tenant_has_only_its_share_out(site):
    chat = Chat(site, per_group=3)
    chat.hold(*range(20))
    large = [await chat.say(n) for n in range(20)]
    assert await ended([await chat.say(99, "b"), await chat.say(98, None)]) == [Status.SUCCEEDED] * 2
    assert (sorted(chat.began["a"]), await site.store.parked_for("chat", "group")) == ([0, 1, 2], 17)
    for event in chat.held.values():
        event.set()
    await ended(large)
    assert chat.most["a"] == 3


async def test_the_parked_go_by_priority_and_then_as_they_became_due(site):
    chat = Chat(site)
    tasks = await chat.behind_a_held_one(0)
    tasks += [await chat.say(1, delay=0.3), await chat.say(2), await chat.say(3, priority=9)]

    async def is_due():
        return await site.store.parked_for("chat", "group") == 3

    await eventually(is_due)
    tasks += [await chat.say(4, priority=0), await chat.say(5)]
    chat.held[0].set()
    await ended(tasks)
    assert chat.began["a"] == [0, 3, 2, 1, 5, 4]


async def test_a_worker_parks_what_comes_from_a_producer_without_a_store(site):
    chat = Chat(site)
    await chat.behind_a_held_one(0)
    publisher = site.client._backend.fabric.publisher
    for n in (1, 2, 2, 3):
        request = Request(task_id=f"t{n}", capability="chat", params={"n": n, "room": "a"})
        await publisher.send(publisher.message_for(request))

    async def are_parked():
        return await site.store.parked("chat") == 3

    await eventually(are_parked)
    chat.held[0].set()
    await ended([site.client.task("t3")])
    assert (chat.began["a"], chat.most["a"]) == ([0, 1, 2, 3], 1)


@pytest.mark.parametrize(
    ("by", "fields", "group"),
    [
        ("id", {"params": {"id": 42}}, "42"),
        ("id", {"params": {"id": 42.0}}, "42"),
        ("id", {"params": {"id": "茶"}}, "茶"),
        ("id", {"params": {"id": None}}, None),
        ("order.customer", {"params": {"order": {"customer": "c"}}}, "c"),
        ("order.customer", {"params": {"order": "text"}}, None),
        ("meta.tenant", {"meta": {"tenant": "acme"}}, "acme"),
        ("meta.tenant", {"params": {"tenant": "acme"}}, None),
    ],
)
def test_a_task_s_group(by, fields, group):
    assert groups.group_of(Request(**fields), Grouping(by=by)) == group


class Order(BaseModel):
    customer: str
    extras: dict[str, str] = {}


def handle(order: Order | None, room: str) -> None: ...


@pytest.mark.parametrize("by", ["room", "order.customer", "order.extras.any", "meta.tenant"])
def test_a_group_by_that_can_have_a_value_is_accepted(by):
    assert Agent("a").capability("chat", group_by=by)(handle) is handle


@pytest.mark.parametrize(
    ("options", "fix"),
    [
        ({"group_by": "rom"}, "Did you mean `room`"),
        ({"group_by": "tenant"}, '"meta.tenant"'),
        ({"group_by": "order.costumer"}, "Did you mean `customer`"),
        ({"group_by": "room.id"}, "no `id` there"),
        ({"group_by": "order..customer"}, "a dotted path"),
        ({"group_by": "meta._token"}, "starts with `_`"),
        ({"per_group": 4}, "needs a `group_by`"),
        ({"group_by": "room", "per_group": 0}, "per_group"),
    ],
)
def test_a_wrong_group_by_is_refused_with_the_fix(options, fix):
    with pytest.raises(ConfigError, match=fix):
        Agent("a").capability("chat", **options)(handle)


async def test_a_cancelled_head_keeps_its_place_until_its_handler_has_stopped(site):
    began, may_stop = asyncio.Event(), asyncio.Event()

    @site.agent.capability("chat", group_by="room")
    async def chat(room: str, n: int):
        site.did.append(n)
        if n == 0:
            began.set()
            try:
                await asyncio.Event().wait()
            finally:
                await may_stop.wait()
                site.did.append("stopped")

    tasks = [await site.submit("chat", {"room": "a", "n": n}) for n in range(3)]
    await began.wait()
    assert [await task.cancel() for task in tasks[:2]] == [Status.CANCELLED] * 2
    assert await site.store.parked_for("chat", "group") == 1
    may_stop.set()
    await ended(tasks)
    assert site.did == [0, "stopped", 2]
    await nothing_is_left(site)


async def test_deadlines_at_the_head_and_in_the_line_free_the_group(site):
    chat = Chat(site)
    chat.hold(0)
    tasks = [await chat.say(0, expires=1), await chat.say(1, expires=0.3), await chat.say(2)]
    await site.client.task(tasks[1].id).result(30)
    assert await ended(tasks) == [Status.TIMEOUT, Status.TIMEOUT, Status.SUCCEEDED]
    assert "behind other tasks of its group" in (await tasks[1].result()).error.message
    assert chat.began["a"] == [0, 2]


async def purge(site):
    fabric = site.client._backend.fabric
    delivery = await eventually(lambda: fabric.transport.pull(fabric.topology.shared_queue("chat")))
    delivery.ack()


async def without_a_worker(site, count):
    await site.start()
    await site.stop()
    return [await site.client.submit("chat", {"n": n, "room": "a"}) for n in range(count)]


async def test_parked_tasks_outlast_a_restart_and_a_purged_queue(site, quick_checks):
    chat = Chat(site)
    tasks = await without_a_worker(site, 4)
    await purge(site)
    await site.start()
    await ended(tasks)
    assert chat.began["a"] == [0, 1, 2, 3]


async def test_a_producer_that_dies_between_record_and_publish_blocks_nothing(site, monkeypatch):
    chat = Chat(site)
    monkeypatch.setattr(parking, "RELAY_TIMEOUT", 0.3)
    with monkeypatch.context() as dead:
        dead.setattr(ParkedRelay, "on_alert", lambda *_: None)
        tasks = await without_a_worker(site, 3)
    await site.start()
    await ended(tasks)
    assert chat.began["a"] == [0, 1, 2]


@asynccontextmanager
async def paused_chat():
    agent = Agent("a")
    agent.capability("chat", group_by="room")(handle)
    async with Fabric(agent, clock="manual") as fabric:
        (worker,) = fabric._workers
        await worker.store.put("paused", "chat", True)
        await worker._operator.read(worker.store)
        await worker.intakes[0].adjust()
        yield fabric, worker


async def test_a_message_that_only_waits_in_a_long_queue_is_not_sent_again():
    async with paused_chat() as (fabric, worker):
        for room in "abc":
            await fabric.client.submit("chat", {"order": None, "room": room})
        queue = worker.fabric.topology.shared_queue("chat")
        await fabric.advance(290)
        assert (await worker.fabric.transport.depth(queue)).ready == 3
        await fabric.advance(300)  # at last it is, since the queue may have been purged and filled again
        assert (await worker.fabric.transport.depth(queue)).ready == 6


async def test_the_places_of_dead_workers_are_not_leaked():
    agent = Agent("a")
    agent.capability("chat", group_by="room")(handle)
    async with Fabric(agent) as fabric:
        fabric.fault("chat", "crash", times=4)
        tasks = [await fabric.client.submit("chat", {"order": None, "room": "a"}) for _ in range(3)]
        replies = [await task.result(30) for task in tasks]
    assert [(reply.ok, reply.attempts) for reply in replies] == [(False, 3), (True, 2), (True, 1)]


async def test_a_head_whose_record_is_lost_is_forgotten(site):
    Chat(site)
    tasks = await without_a_worker(site, 2)
    await purge(site)

    def lose(ledger):
        if record := ledger.record(tasks[0].id):
            record.expires_at = ledger.now - 1
            ledger.save(record)

    await site.store.change(lose)
    await site.store.change(groups.tend, "chat", "a")
    await site.start()
    assert await ended(tasks[1:]) == [Status.SUCCEEDED]


@pytest.mark.parametrize(
    ("options", "at_once"),
    [({"group_by": None}, 6), ({"per_group": 3}, 3), ({"group_by": "n"}, 6)],
    ids=["dropped", "raised", "changed"],
)
async def test_a_deploy_changes_the_grouping_of_a_backlog(site, options, at_once):
    Chat(site)
    tasks = await without_a_worker(site, 6)
    chat = Chat(site, Agent("site", "2"), **options)
    chat.hold(*range(6))
    await site.start(chat.agent)
    await eventually(lambda: chat.running["a"] == at_once)
    for event in chat.held.values():
        event.set()
    assert set(await ended(tasks)) == {Status.SUCCEEDED}
    assert chat.most["a"] == at_once
    await nothing_is_left(site)


async def test_a_raised_limit_is_filled_even_if_that_takes_several_transactions(site, monkeypatch):
    monkeypatch.setattr(groups, "AT_ONCE", 2)
    Chat(site)
    tasks = await without_a_worker(site, 8)
    chat = Chat(site, Agent("site", "2"), per_group=7)
    chat.hold(*range(8))
    await site.start(chat.agent)
    assert await site.store.parked_for("chat", "group") == 1
    for event in chat.held.values():
        event.set()
    await ended(tasks)


async def test_a_deploy_is_undone_when_its_workers_have_gone(site):
    Chat(site)
    await site.start()
    await site.start(Chat(site, Agent("site", "2"), group_by=None).agent)
    old = site.workers[0]

    async def grouped_by():
        await old._declare_groups_and_schedules(starting=False)
        return (await site.store.change(groups.grouping_of, "chat")).by

    await old.fabric.directory.warmed()
    await eventually(lambda: "site@2" in old.fabric.directory.providers["chat"].pools)
    assert await grouped_by() is None
    await site.workers.pop().__aexit__()
    assert await eventually(grouped_by) == "room"


def converses(site, first):
    @site.durable("ask")
    async def ask(ctx: Context):
        return await ctx.wait("answer")

    @site.durable("chat", group_by="room")
    async def chat(ctx: Context, n: int, room: str = "a"):
        await ctx.step("begin", site.did.append, n)
        if n == 0:
            await first(ctx)
            await ctx.step("end", site.did.append, "end of 0")
        elif n in site.held:
            await site.held[n].wait()

    site.held = {}


async def say(site, *numbers, **options):
    return [await site.submit("chat", {"n": n, "room": "a"}, **options) for n in numbers]


async def test_a_sleeping_task_keeps_its_place(site):
    converses(site, lambda ctx: ctx.sleep("nap", 0.4))
    await ended(await say(site, 0, 1))
    assert site.did == [0, "end of 0", 1]
    assert "suspended" in [event["kind"] for event in site.events]


@pytest.mark.parametrize(
    "first", [lambda ctx: ctx.wait("answer"), lambda ctx: ctx.call("ask")], ids=["itself", "its child"]
)
async def test_later_tasks_pass_one_that_waits_for_a_person_and_it_resumes_first(site, first):
    converses(site, first)
    site.held[1] = asyncio.Event()
    tasks = await say(site, 0, 1, 2)
    await eventually(lambda: 1 in site.did)
    (wait,) = await tasks[0].waits()
    await site.client.task(wait.task_id).signal("answer")

    async def is_in_line():
        return await site.store.parked_for("chat", "group") == 2

    await eventually(is_in_line)
    site.held[1].set()
    await ended(tasks)
    assert site.did == [0, 1, "end of 0", 2]
    await nothing_is_left(site)


@pytest.mark.parametrize("through", ["chat", "relay"])
async def test_a_task_that_awaits_a_descendant_in_its_own_group_lets_it_pass(site, through):
    async def join(ctx, capability):
        await ctx.join([await ctx.submit(capability, {"n": 5, "room": "a"})])

    @site.durable("relay")
    async def relay(ctx: Context, n: int, room: str):
        await ctx.sleep("so that its parent is suspended", 0.5)
        await join(ctx, "chat")

    converses(site, lambda ctx: join(ctx, through))
    await ended(await say(site, 0))
    assert site.did == [0, 5, "end of 0"]


async def test_a_task_behind_a_key_holds_no_place(site):
    converses(site, lambda ctx: ctx.wait("answer"))
    tasks = await say(site, 0, 0, idempotency_key="k")
    await ended(await say(site, 1))
    await tasks[1].signal("answer")
    await ended(tasks)
    assert site.did == [0, 1, "end of 0"]
    await nothing_is_left(site)


async def test_the_heads_in_a_long_queue_are_looked_for_later_but_still_found(monkeypatch):
    monkeypatch.setattr(backlogs, "SENT_BETWEEN_LOOKS", 1)
    monkeypatch.setattr(backlogs, "SLOW_RATE", 0.05)
    async with paused_chat() as (fabric, worker):
        for room in range(8):
            await fabric.client.submit("chat", {"order": None, "room": str(room)})
            await fabric.advance(0)
        looks = [round(due_in) for _, due_in in await worker.store.marks(9)]
        assert looks == [20, 40, 60, 80, 100, 120, 120, 120]
        queue = worker.fabric.topology.shared_queue("chat")
        for _ in range(8):
            await purge(fabric)
        await fabric.advance(21)
        assert (await worker.fabric.transport.depth(queue)).ready == 1


async def test_many_silent_heads_share_one_look_at_their_queue():
    asked = []

    async def depth(queue):
        asked.append(queue)
        await asyncio.sleep(0)
        return SimpleNamespace(ready=7)

    lengths = backlogs.Backlogs(SimpleNamespace(depth=depth), Topology("a"), SimpleNamespace(providers={}))
    assert await asyncio.gather(*(lengths.look("chat") for _ in range(200))) == [7] * 200
    assert len(asked) == 1
    await lengths.look("chat")
    assert len(asked) == 2

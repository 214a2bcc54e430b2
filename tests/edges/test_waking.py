"""Those who wait for another's task are woken, and tasks behind a key are parked until they are."""

import asyncio
from collections import defaultdict

import pytest

from reach_mq import Agent, Client, Context, Retry, Status
from reach_mq.fabric import watches
from reach_mq.fabric.parked import ParkedRelay
from reach_mq.protocol.messages import Request, Update
from reach_mq.store import parking, rules, watching
from reach_mq.store.parts import Envelope
from reach_mq.store.records import ClaimRequest
from reach_mq.transport.base import Message
from tests.support import eventually
from tests.support.fleet import echo_agent


@pytest.fixture(params=["sqlite", "redis", "postgres"], autouse=True)
def each_store(request, where, url_of_store):
    where["store"] = url_of_store(request.param)


@pytest.fixture
def no_looks(monkeypatch):
    """Only a nudge or a deadline ends a follower's pause, once it is listed."""
    monkeypatch.setattr(watches, "WOKEN_PAUSE", 600)


@pytest.fixture
async def stranger(where):
    """It is not entered, so it has yet to connect to the broker."""
    client = Client(**where)
    yield client
    await client.close()


def teller(**options):
    """It says each word that is put into `agent.words`, until that is None."""
    agent = Agent("teller")
    agent.words = asyncio.Queue()

    @agent.capability("tell", **options)
    async def tell(ctx: Context) -> str:
        while word := await agent.words.get():
            await ctx.emit(word)
        return "done"

    return agent


async def record_of(fleet, task):
    return await (await fleet.fabric.store()).record(task.id)


async def asleep(client, count=1):
    """Until so many followers sleep that are listed in their records."""
    its = client._backend.fabric.watches

    def sleepers():
        return sum(len(each.sleepers._sleeping) for each in its._watches.values() if each.listed) == count

    await eventually(sleepers)


@pytest.mark.parametrize("durable", [False, True])
async def test_a_stranger_is_woken_by_each_update_and_by_the_end(fleet, stranger, no_looks, durable):
    agent = await fleet.start(teller(durable=durable))
    task = await fleet.client.submit("tell", updates=True, reply=False)
    result, heard = asyncio.create_task(stranger.task(task.id).result()), []
    await asleep(stranger)

    async def listen():
        async for update in stranger.task(task.id).updates():
            heard.append(update.data)

    listening = asyncio.create_task(listen())
    for word in ("one", "two", None):
        await asleep(stranger, 2)
        agent.words.put_nowait(word)
        await eventually(lambda word=word: word in heard or listening.done())

    assert (heard, (await result).unwrap()) == (["one", "two"], "done")
    assert (await record_of(fleet, task)).watchers is None


@pytest.mark.parametrize("ending", ["cancelled", "timeout"])
async def test_a_task_that_never_starts_wakes_a_stranger_too(fleet, stranger, no_looks, ending):
    await fleet.start(echo_agent())
    await fleet.pause()
    task = await fleet.client.submit("echo", expires=2 if ending == "timeout" else None)
    result = asyncio.create_task(stranger.task(task.id).result(30))
    if ending == "cancelled":
        await asleep(stranger)
        await task.cancel()
    assert (await result).status == (await task.result(30)).status == ending


@pytest.mark.parametrize("recovery", ["its own look", "a new listener"])
async def test_a_lost_nudge_is_made_up_for(fleet, stranger, monkeypatch, request, recovery):
    async def lose(*_):
        pass

    monkeypatch.setattr(ParkedRelay, "_nudge", lose)
    if recovery == "a new listener":
        request.getfixturevalue("no_looks")
    agent = await fleet.start(teller())
    task = await fleet.client.submit("tell")
    result = asyncio.create_task(stranger.task(task.id).result(30))
    await asleep(stranger)
    agent.words.put_nowait(None)
    await task.result()
    if recovery == "a new listener":
        await stranger._backend.fabric.transport._in.raw.close()
    assert (await result).ok


async def test_a_stranger_needs_no_broker(fleet, where, closed_url):
    agent = await fleet.start(teller())
    task = await fleet.client.submit("tell")
    alone = Client(**where | {"url": closed_url})
    result = asyncio.create_task(alone.task(task.id).result(30))
    await eventually(lambda: alone._backend.fabric.watches._next_connect)
    agent.words.put_nowait(None)
    assert (await result).ok
    await alone.close()


async def test_a_record_lists_only_its_latest_watchers_and_keeps_its_time(fleet):
    await fleet.start(echo_agent())
    await fleet.pause()
    task, store = await fleet.client.submit("echo"), await fleet.fabric.store()
    before = await record_of(fleet, task)
    for number in range(watching.MOST_WATCHERS + 1):
        await store.change(watching.watch, task.id, f"p{number}", number == 1)
    await store.change(watching.watch, task.id, "p1", False)

    after = await record_of(fleet, task)
    assert after.watchers == {f"p{number}": number == 1 for number in range(1, watching.MOST_WATCHERS + 1)}
    assert (after.updated_at, after.expires_at) == (before.updated_at, before.expires_at)


async def test_stored_updates_leave_out_the_late_ones_of_an_earlier_attempt(fleet):
    store = await fleet.fabric.store()
    late = [Update(seq=seq, attempt=attempt, kind="chunk") for seq, attempt in enumerate([1, 2, 1, 2], 1)]
    await store.add_updates("t", late, None)
    assert [each.seq async for each in fleet.client._backend.track("t").stored_updates(0)] == [1, 2, 4]


@pytest.fixture
async def behind(fleet, monkeypatch):
    """A first task runs, and three more with its key are parked. Each run ends as `gates` is told."""
    monkeypatch.setattr(rules, "YOUNG_RUN", 0)
    gates = defaultdict(asyncio.get_running_loop().create_future)

    async def work(_):
        await gates[len(agent.ran)]

    agent = await fleet.start(echo_agent(work=work))
    first = await fleet.client.submit("echo", idempotency_key="k")
    await eventually(lambda: agent.ran)
    others = [await fleet.client.submit("echo", idempotency_key="k") for _ in range(3)]
    await parked(fleet, 3)
    return agent, gates, first, others


async def parked(fleet, count):
    async def are_so_many():
        return await (await fleet.fabric.store()).parked_for("echo", "key") == count

    await eventually(are_so_many)


async def test_duplicates_are_parked_and_then_get_the_one_result(fleet, behind):
    agent, gates, first, others = behind
    assert await others.pop().cancel() is Status.CANCELLED
    gates[1].set_result(None)

    assert [(await task.result(30)).replayed for task in (first, *others)] == [False, True, True]
    assert agent.ran == [0]
    await parked(fleet, 0)


@pytest.mark.parametrize("how", ["fails", "backs off", "is cancelled"])
async def test_one_duplicate_takes_the_key_when_its_holder(fleet, behind, how):
    agent, gates, first, others = behind
    if how == "is cancelled":
        await first.cancel()
    else:
        gates[1].set_exception(Retry(after=600) if how == "backs off" else ValueError())
    await eventually(lambda: len(agent.ran) == 2)
    gates[2].set_result(None)

    assert sorted([(await task.result(30)).replayed for task in others]) == [False, True, True]
    assert len(agent.ran) == 2


async def test_a_duplicate_is_woken_if_its_holder_has_vanished(fleet, monkeypatch):
    monkeypatch.setattr(rules, "YOUNG_RUN", 0)
    monkeypatch.setattr(parking, "HOLDER_CHECK", 0.2)
    await fleet.start(echo_agent())
    store = await fleet.fabric.store()
    store.renew("elsewhere", 600)
    holder = Request(task_id="lost", capability="echo", idempotency_key="k")
    await store.claim(holder, ClaimRequest("elsewhere", "token", "echo@1", "instance"))
    task = await fleet.client.submit("echo", idempotency_key="k")
    await parked(fleet, 1)
    (first_look,) = await store.marks(1)
    store.renew("elsewhere", 0)
    assert (first_look[0], (await task.result(30)).ok) == ("lost", True)


async def test_a_parked_task_keeps_properties_that_are_not_text(fleet, behind):
    _, gates, _, _ = behind
    body, binary = b'{"task_id": "odd", "idempotency_key": "k"}', b"\xff\x00".decode(errors="surrogateescape")
    await fleet.fabric.transport.publish(
        Message(fleet.fabric.topology.tasks, "echo", body, correlation_id=binary)
    )
    await parked(fleet, 4)
    stored = await (await fleet.fabric.store()).envelope("odd")
    gates[1].set_result(None)

    assert Envelope.model_validate_json(stored).correlation_id == binary
    assert (await fleet.client.task("odd").result(30)).replayed


async def test_a_wait_in_a_child_wakes_those_who_follow_its_parent(fleet, stranger, no_looks):
    agent, may_ask = Agent("family", calls=["ask"]), asyncio.Event()

    @agent.capability("ask", durable=True)
    async def ask(ctx: Context) -> None:
        await may_ask.wait()
        await ctx.wait("ok")

    @agent.capability("top")
    async def top(ctx: Context) -> None:
        await ctx.call("ask")

    await fleet.start(agent)
    task = await fleet.client.submit("top")
    tracker = stranger._backend.track(task.id)

    async def follow():
        follower = tracker.follower()
        while not (waits := await tracker.waits()):
            await tracker.pause(follower, 1)
        return waits

    following = asyncio.create_task(follow())
    await asleep(stranger)
    may_ask.set()
    await eventually(following.done)
    assert [wait.name for wait in following.result()] == ["ok"]
    await task.cancel()

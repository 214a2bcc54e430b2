"""Finding capabilities and choosing instances: discover, patterns, directed tasks, preferred and standby."""

import asyncio
import json
from itertools import count

import pytest

from reach_mq import Client, ReachError, Retry, Worker
from tests.support import Proxy, eventually
from tests.support.fleet import by_pool, echo_agent


@pytest.mark.in_memory
async def test_discover_follows_instances_as_they_come_and_go(fleet):
    assert await fleet.client.discover() == []
    old = echo_agent("a", "1.9", capability="text.echo", description="Old.", aliases=["say"])
    new = echo_agent("a", "1.10", capability="text.echo", description="New.")
    await fleet.start(old, new, echo_agent("b", capability="image.echo"))

    async with Client(**fleet.where) as newcomer:
        await eventually(lambda: len(newcomer._backend.fabric.directory.heard) == 3)
        assert [each.name for each in await newcomer.discover()] == ["image.echo", "text.echo"]
    [found] = await fleet.client.discover("text.")
    assert (found.description, found.aliases) == ("New.", ["say"])
    assert found.input_schema["properties"]["n"]["type"] == found.output_schema["type"] == "integer"
    assert {(each.agent, each.version, each.healthy, each.load) for each in found.instances} == {
        ("a", "1.9", True, 0),
        ("a", "1.10", True, 0),
    }

    await fleet.stop(new)
    assert [each.description for each in await fleet.client.discover("text.*")] == ["Old."]
    await fleet.stop(old)
    assert await fleet.client.discover("text") == []


@pytest.mark.in_memory
async def test_a_pattern_picks_a_live_capability_and_the_same_one_for_a_key(fleet):
    names = ["text.one", "text.deep.two", "textile"]
    await fleet.start(*(echo_agent(f"a{i}", capability=name) for i, name in enumerate(names)))
    first = await fleet.calls(40, "text.*", key=lambda item: item["n"])
    again = await fleet.calls(40, "text.*", key=lambda item: item["n"])
    assert {reply.capability for reply in first} == {"text.one", "text.deep.two"}
    assert [(reply.capability, reply.replayed) for reply in again] == [(r.capability, True) for r in first]

    assert by_pool(await fleet.calls(20, "text.*", agent="a1")) == {"a1@1": 20}
    assert (await fleet.client.call("image.*")).error.code == "capability_not_found"


@pytest.mark.in_memory
async def test_a_known_capability_queues_unless_an_agent_is_required(fleet, caplog):
    await fleet.stop(await fleet.start(echo_agent()))
    assert (await fleet.client.call("echo", require_agent=True)).error.code == "no_agent"
    with pytest.raises(ReachError) as refused:
        await fleet.client.submit("echo", require_agent=True)
    assert refused.value.code == "no_agent"
    unknown = await fleet.client.call("ecko", require_agent=True)
    assert unknown.error.code == "capability_not_found" and "`echo`" in unknown.error.message

    waiting = asyncio.create_task(fleet.client.call("echo", {"n": 7}))
    await eventually(lambda: "no live instance" in caplog.text)
    assert "capability=echo" in caplog.text
    agent = await fleet.start(echo_agent())
    assert (await waiting).result == 7
    assert agent.ran == [7]
    assert (await fleet.client.call("echo", require_agent=True)).ok


async def test_reach_call_says_that_it_waits_for_an_instance(fleet, reach):
    await fleet.stop(await fleet.start(echo_agent()))
    call = reach.spawn("call", "echo", "n=41")
    await asyncio.to_thread(call.wait_for, "no live instance")
    agent = await fleet.start(echo_agent())
    assert await asyncio.to_thread(call.wait) == 0
    assert agent.ran == [41]


async def test_a_directed_task_goes_to_its_agent_or_nowhere(fleet):
    await fleet.start(echo_agent("a", "1"), echo_agent("a", "2"), echo_agent("b"))
    assert by_pool(await fleet.calls(40, agent="a@2")) == {"a@2": 40}
    assert by_pool(await fleet.calls(40, agent="a")).keys() == {"a@1", "a@2"}
    absent = await fleet.client.call("echo", agent="a@3")
    assert (absent.status, absent.error.code) == ("rejected", "no_agent")
    assert "a@1, a@2, b@1" in absent.error.message


async def test_a_directed_task_stays_with_its_agent_through_retries(fleet):
    async def twice_in_vain(n):
        if chosen.ran.count(n) < 3:
            raise Retry

    chosen, other = echo_agent("a", work=twice_in_vain, backoff=[0.1]), echo_agent("b", preferred=True)
    await fleet.start(chosen, other)
    assert {(r.agent, r.attempts) for r in await fleet.calls(20, agent="a")} == {("a@1", 3)}
    assert other.ran == []


async def test_preferred_instances_are_served_first_while_they_have_a_slot(fleet):
    gate = asyncio.Event()
    gate.set()
    preferred = echo_agent("fast", work=lambda _: gate.wait(), preferred=True, concurrency=8)
    await fleet.start(echo_agent("spare"), preferred)
    assert by_pool(await fleet.calls(30, window=1)) == {"fast@1": 30}

    gate.clear()
    async with fleet.load(9) as replies:  # eight get stuck, and the ninth has to spill over
        await eventually(lambda: len(preferred.ran) == 38 and len(replies) > 10)
        answered = by_pool(replies)
        gate.set()
    assert answered.keys() == {"spare@1"}


@pytest.mark.in_memory
async def test_a_standby_works_only_while_no_other_is_healthy(fleet):
    primary = await fleet.start(echo_agent("primary"))
    await fleet.start(echo_agent("spare", standby=True))
    assert by_pool(await fleet.calls(50)) == {"primary@1": 50}
    assert by_pool(await fleet.calls(5, agent="spare")) == {"spare@1": 5}

    await fleet.stop(primary)
    assert by_pool(await fleet.calls(20)) == {"spare@1": 20}

    await fleet.start(echo_agent("primary"))
    await eventually(lambda: fleet.states()["spare@1"] == "standby")
    assert by_pool(await fleet.calls(50)) == {"primary@1": 50}


async def test_a_slow_instance_takes_work_in_proportion_to_its_speed(fleet):
    # Speeds are counted in ticks that wait for every slot to fill, so the machine's own speed plays no part.
    ticks, busy = count(), {}

    def taking(duration):
        async def work(n):
            busy[n] = [duration, done := asyncio.Event()]
            await done.wait()

        return work

    agents = [
        echo_agent(name, work=taking(duration), concurrency=4)
        for name, duration in (("one", 1), ("two", 1), ("slow", 10))
    ]
    await fleet.start(*agents)
    calls = asyncio.create_task(fleet.calls(420, window=420))
    while not calls.done() and next(ticks) < 1000:
        await eventually(lambda: len(busy) == 12 or sum(len(agent.ran) for agent in agents) == 420)
        for n, slot in list(busy.items()):
            slot[0] -= 1
            if not slot[0]:
                busy.pop(n)[1].set()
        await asyncio.wait([calls], timeout=0.01)
    shares = by_pool(await calls)
    assert shares["slow@1"] / shares["one@1"] == pytest.approx(0.1, abs=0.03)


async def test_reach_agents_and_capabilities_show_the_fleet(fleet):
    gate = asyncio.Event()

    async def work(n):
        if n == 0:
            raise ValueError("no zeros")
        await (gate.wait() if n == 99 else asyncio.sleep(0.02))

    agent = await fleet.start(echo_agent("talker", "2.1", work=work, concurrency=4, aliases=["say"]))
    await fleet.calls(4)
    running = await fleet.client.submit("say", {"n": 99})
    await eventually(lambda: 99 in agent.ran)
    listed, table, described, text = await asyncio.gather(
        *(fleet.reach(command, *flag) for command in ("agents", "capabilities") for flag in (["--json"], []))
    )
    gate.set()
    await running.result()

    [one] = json.loads(listed.stdout)
    assert (one["agent"], one["version"], one["healthy"], one["load"]) == ("talker", "2.1", True, 0.25)
    assert one["latency_ms"] > 0 and 0 < one["error_rate"] <= 0.25 and one["last_heartbeat"]
    assert table.stdout.splitlines()[1].split()[1:6] == ["talker", "2.1", "healthy", "serving", "1/4"]
    [echo] = json.loads(described.stdout)
    assert (echo["name"], echo["aliases"], echo["output_schema"]["type"]) == ("echo", ["say"], "integer")
    assert [line.strip() for line in text.stdout.splitlines()] == [
        "echo(n?: integer) -> integer",
        "Give back the number.",
        "aliases: say",
        "1 live, 0 queued, 4 run",
    ]

    await fleet.stop(agent)
    [remembered] = json.loads((await fleet.reach("capabilities", "--json")).stdout)
    assert (remembered["description"], remembered["instances"]) == ("Give back the number.", [])


async def test_a_worker_that_listens_again_answers_the_probes_that_it_missed(where, monkeypatch):
    monkeypatch.setattr("reach_mq.worker.presence.HEARTBEAT_INTERVAL", 3600)
    with Proxy(where["url"]) as proxy:
        async with Worker(echo_agent("a"), **where | {"url": proxy.url}), Client(**where) as client:
            await client.discover()
            directory = client._backend.fabric.directory
            await eventually(lambda: directory.heard)
            with monkeypatch.context() as patch:  # as in a long outage
                patch.setattr("reach_mq.directory.roster.SILENCE", -1)
                directory.forget_silent()
            assert not directory.heard

            proxy.cut()
            await eventually(lambda: directory.heard, 10)

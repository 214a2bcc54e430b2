"""`reach weight`, `alias`, `pause` and `resume`: live, and across restarts."""

import asyncio
import json

import pytest

from reach_mq import ReachError, Worker
from reach_mq.admin import controls
from reach_mq.background import Background
from tests.support import eventually
from tests.support.fleet import by_pool, echo_agent


async def test_a_weight_can_be_set_before_its_pool_exists_and_outlasts_restarts(fleet):
    await fleet.start(echo_agent(version="1"))
    assert "takes effect when one starts" in (await fleet.reach("weight", "echo@2", "0")).stderr
    await fleet.stop(await fleet.start(echo_agent(version="2", weight=300)))
    await fleet.start(echo_agent(version="2", weight=300))
    assert by_pool(await fleet.calls(50)) == {"echo@1": 50}

    printed = (await fleet.reach("weight", "echo@2", "25")).stdout
    assert [line.split() for line in printed.splitlines()[1:]] == [
        ["echo", "echo@1", "100", "80.0%"],
        ["echo", "echo@2", "25", "20.0%"],
    ]
    await fleet.reach("weight", "echo@2", "--clear")
    await eventually(lambda: [each.share for each in controls.shares(fleet.fabric)] == [0.25, 0.75])


async def test_a_weight_for_a_pool_that_is_not_live_names_those_that_are(fleet):
    await fleet.start(echo_agent("summ", "1.0"), echo_agent("summ", "2.0"))
    for arguments in (["0"], ["0", "--json"], [], ["--clear"]):
        said = (await fleet.reach("weight", "summ@2", *arguments)).stderr
        assert "`summ@2` has no live instance. Live pools of `summ`: `summ@1.0`, `summ@2.0`." in said
        assert ("takes effect" in said) == ("0" in arguments)
    assert "Did you mean `summ@2.0`?" in (await fleet.reach("weight", "sum@2.0", "0")).stderr
    assert (await fleet.reach("weight", "summ@2.0", "0")).stderr == ""


async def test_without_a_number_weight_lists_the_shares_and_all_that_is_saved(fleet):
    assert "no saved weights" in (await fleet.reach("weight")).stderr
    await fleet.start(echo_agent(version="1"), echo_agent(version="2"))
    saved = {"echo@2": 25, "gone@1": 0}
    for pool, weight in saved.items():
        await controls.set_weight(fleet.fabric, pool, weight)
    for arguments in ([], ["echo@2"]):
        done = await fleet.reach("weight", *arguments)
        assert [line.split() for line in done.stdout.splitlines()[1:]] == [
            ["echo", "echo@1", "100", "80.0%", "-"],
            ["echo", "echo@2", "25", "20.0%", "25"],
            ["-", "gone@1", "0", "not", "live", "0"],
        ]
        assert ("Nothing was changed" in done.stderr) == bool(arguments)
    unversioned = (await fleet.reach("weight", "echo")).stderr
    assert "`reach weight echo@VERSION N`" in unversioned and "no live instance" not in unversioned
    absent = json.loads((await fleet.reach("weight", "--json")).stdout)[-1]
    assert absent == {"capability": None, "pool": "gone@1", "weight": 0, "share": None, "saved": 0}
    for arguments in ([], ["echo@2", "5"]):
        assert "takes a pool" in (await fleet.reach("weight", *arguments, "--clear", exit_code=2)).stderr
    assert await (await fleet.fabric.store()).entries("weights") == saved


async def test_a_change_is_pushed_to_workers_and_does_not_wait_for_their_next_look(fleet, monkeypatch):
    every = Background.every
    monkeypatch.setattr(Background, "every", lambda self, _seconds, chore: every(self, 600, chore))
    await fleet.start(echo_agent())
    await controls.set_weight(fleet.fabric, "echo@1", 0)
    await eventually(lambda: fleet.states() == {"echo@1": "directed"})
    await controls.set_paused(fleet.fabric, "echo", True)
    await eventually(lambda: fleet.states() == {"echo@1": "paused"})


@pytest.mark.parametrize(
    ("pool", "weight", "complaint"),
    [
        ("echo", 1, "name@version"),
        ("a@b@c", 1, "version"),
        ("a@1", -1, "from 0"),
        ("a@1", float("nan"), "from 0"),
    ],
)
async def test_a_wrong_weight_is_refused(fleet, pool, weight, complaint):
    with pytest.raises(ReachError, match=complaint):
        await controls.set_weight(fleet.fabric, pool, weight)
    assert await (await fleet.fabric.store()).entries("weights") == {}


async def test_pause_lets_running_tasks_finish_and_outlasts_restarts(fleet):
    gate = asyncio.Event()
    first = await fleet.start(echo_agent(work=lambda _: gate.wait(), concurrency=1))
    running, waiting = [await fleet.client.submit("echo", {"n": n}) for n in range(2)]
    await eventually(lambda: first.ran)
    await fleet.reach("pause", "echo")
    await eventually(lambda: fleet.states() == {"echo@1": "paused"})
    gate.set()
    assert (await running.result(30)).ok

    await fleet.stop(first)
    second = await fleet.start(echo_agent())
    late = await fleet.client.call("echo", timeout=1)
    assert late.status == "timeout" and "paused" in late.error.message
    assert (first.ran, second.ran) == ([0], [])

    await fleet.reach("resume", "echo")
    assert (await waiting.result(30)).result == 1
    assert "`echo`" in (await fleet.reach("pause", "ecko", exit_code=2)).stderr


async def test_an_alias_works_at_once_outlasts_restarts_and_can_be_freed(fleet):
    first = await fleet.start(echo_agent())
    await fleet.reach("alias", "say", "echo")
    assert (await fleet.client.call("say")).capability == "echo"

    await fleet.stop(first)
    queued = await fleet.client.submit("say", {"n": 1})
    await fleet.fabric.transport.unbind(fleet.fabric.topology.name_binding("say", "echo"))
    second = await fleet.start(echo_agent())
    assert (await queued.result(30)).capability == "echo"
    assert (await fleet.client.call("say", {"n": 2}, agent="echo")).ok
    assert second.ran == [1, 2]

    await fleet.reach("alias", "say", "--clear")
    await eventually(lambda: fleet.fabric.directory.aliases("echo") == [])
    assert (await fleet.client.call("say")).error.code == "capability_not_found"


async def test_a_name_that_is_taken_is_refused(fleet, monkeypatch):
    await fleet.start(echo_agent(aliases=["say"]), echo_agent("b", capability="other"))
    assert "already a capability" in (await fleet.reach("alias", "other", "echo", exit_code=2)).stderr
    for name, capability, complaint in (
        ("say", "other", "an alias of `echo`"),
        ("echo", "echo", "already a capability"),
        ("reach.x", "echo", "reserved"),
        ("new", "ecko", "Did you mean"),
    ):
        with pytest.raises(ReachError, match=complaint):
            await controls.set_alias(fleet.fabric, name, capability)
    for agent in (echo_agent(capability="say"), echo_agent(capability="third", aliases=["other"])):
        with pytest.raises(ReachError, match="is already"):
            await Worker(agent, **fleet.where).__aenter__()
    monkeypatch.setattr(controls, "PATIENCE", 0.5)
    with pytest.raises(ReachError, match="A running agent declares"):
        await controls.clear_name(fleet.fabric, "say")
    assert await (await fleet.fabric.store()).entries("names") == {
        "echo": "echo",
        "say": "echo",
        "other": "other",
    }


async def test_a_capability_is_retired_only_when_empty_and_leaves_nothing(fleet, broker, namespace):
    agent = await fleet.start(echo_agent(aliases=["say"]))
    await controls.set_paused(fleet.fabric, "echo", True)
    await eventually(lambda: fleet.states() == {"echo@1": "paused"})
    in_a_lane = await fleet.client.submit("echo", agent="echo")
    await fleet.stop(agent)
    with pytest.raises(ReachError, match="queued tasks"):
        await controls.clear_name(fleet.fabric, "echo")

    await controls.set_paused(fleet.fabric, "echo", False)
    agent = await fleet.start(echo_agent())
    assert (await in_a_lane.result(30)).ok
    with pytest.raises(ReachError, match="still has workers"):
        await controls.clear_name(fleet.fabric, "echo")
    await fleet.stop(agent)
    await controls.clear_name(fleet.fabric, "echo")
    assert [
        name for name in await asyncio.to_thread(broker.names, "queues", namespace) if "echo" in name
    ] == []

    await fleet.start(echo_agent(capability="renamed", aliases=["echo", "say"]))
    assert (await fleet.client.call("echo")).capability == "renamed"


async def test_callbacks_cannot_be_given_an_alias(fleet):
    await fleet.start(echo_agent())
    await (await fleet.client.submit("echo", callback_url="http://127.0.0.1/never-called")).result(30)

    async def registered():
        return "reach.callback" in await (await fleet.fabric.store()).entries("names")

    await eventually(registered)
    with pytest.raises(ReachError, match="cannot have an alias"):
        await controls.set_alias(fleet.fabric, "hook", "reach.callback")

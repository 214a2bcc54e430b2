"""Slips and odd input that must get a clear answer, and change nothing."""

import asyncio
import re
from contextlib import closing
from functools import wraps

import pytest

from reach_mq import Agent, Client, ConfigError, Context, Fail, SyncClient
from reach_mq.admin import overview
from reach_mq.directory.compatibility import incompatibility
from reach_mq.manifest.schemas import json_schema
from reach_mq.protocol.control import Description
from reach_mq.protocol.given_schema import GivenSchema
from reach_mq.protocol.json_schema import takes_a_file
from reach_mq.store.records import Query
from reach_mq.testing import Fabric, fake_context
from reach_mq.worker.presence import Presence
from tests.support import eventually
from tests.support.fleet import echo_agent
from tests.support.gateway import gateway


async def test_an_empty_capability_does_not_free_an_alias(fleet):
    await fleet.start(echo_agent())
    await fleet.reach("alias", "say", "echo")
    await fleet.reach("alias", "say", "", exit_code=2)
    assert (await (await fleet.fabric.store()).entries("names"))["say"] == "echo"


async def test_a_list_of_tasks_knows_aliases_says_that_it_is_cut_off_and_prints_keys_as_text(fleet):
    await fleet.start(echo_agent())
    await fleet.reach("alias", "say", "echo")
    for key in ("first", "second\x1b[2J"):
        reply = await fleet.client.call("echo", idempotency_key=key)
    listed = await fleet.reach("tasks", "--capability", "say", "--limit", "1")
    assert "second [2J" in listed.stdout and "raise --limit" in listed.stderr
    assert "\x1b" not in (await fleet.reach("task", reply.task_id)).stdout


async def test_a_task_that_still_waits_under_an_alias_is_listed_by_it(fleet):
    await fleet.stop(await fleet.start(echo_agent(aliases=["say"])))
    async with Client(**fleet.where) as late:
        task = await late.submit("say")
    assert task.id in (await fleet.reach("tasks", "--capability", "say")).stdout


async def test_a_result_is_shown_with_its_lines_and_its_joiners(fleet):
    agent = Agent("poet")
    agent.capability("poem")(lambda: "one\nt\u200dwo")
    await fleet.start(agent)
    reply = await fleet.client.call("poem")
    assert reply.result in (await fleet.reach("task", reply.task_id)).stdout


async def test_a_wait_for_a_result_that_times_out_names_its_task():
    async with Fabric(echo_agent()) as fabric:
        fabric.fault("echo", "silent")
        task = await fabric.client.submit("echo")
        with pytest.raises(TimeoutError, match=f"{task.id} has not ended within 0.01 s"):
            await task.result(0.01)


@pytest.mark.in_memory
async def test_heartbeats_go_on_after_one_is_refused(fleet, monkeypatch):
    async def refuse_once(self, *arguments, **options):
        beats.append(self)
        if len(beats) == 1:
            raise ConfigError("The broker refuses it.")
        await beat(self, *arguments, **options)

    monkeypatch.setattr("reach_mq.worker.presence.HEARTBEAT_INTERVAL", 0.55)
    await fleet.start(echo_agent())
    beats, beat = [], Presence.beat
    monkeypatch.setattr(Presence, "beat", refuse_once)
    await eventually(lambda: len(beats) > 2)


async def test_a_tool_works_in_a_handler_that_runs_its_own_event_loop():
    async def use_a_tool(ctx: Context):
        (tool,) = await ctx.tools("echo")
        return await tool.call({"n": 3})

    @wraps(use_a_tool)
    def handler(ctx):
        return asyncio.run(use_a_tool(ctx))

    agent = Agent("own-loop", calls=["echo"])
    agent.capability("own.loop")(handler)
    async with Fabric(echo_agent(), agent) as fabric:
        assert (await fabric.client.call("own.loop", timeout=10)).ok


@pytest.mark.in_memory
def test_a_client_can_be_closed_after_its_loop_has_ended(where):
    client = Client(**where)
    asyncio.run(client.discover())
    asyncio.run(client.close())
    assert asyncio.run(client.discover()) == []


@pytest.mark.parametrize("odd", [{"required": True}, {"properties": None}, {"type": 3}])
def test_a_foreign_schema_that_makes_no_sense_says_nothing(odd):
    described = Description(name="odd", input_schema={"type": "object"} | odd)
    assert incompatibility(described, described) is None


def test_a_field_that_fits_a_pattern_is_not_called_unknown():
    schema = GivenSchema({"patternProperties": {"^a_": {}}, "additionalProperties": False}, "type")
    assert "unknown `zz`" in schema.problem({"a_1": 1, "zz": 1})


def test_a_manifests_field_can_be_a_file():
    schema = json_schema({"doc": {"type": "file", "description": "An invoice."}})
    assert takes_a_file(doc := schema["properties"]["doc"], schema) and doc["description"] == "An invoice."


async def test_the_doctor_and_a_trace_name_the_version_for_which_a_task_waits(fleet):
    retired = await fleet.start(echo_agent(version="1"))
    await fleet.start(echo_agent(version="2"))
    await fleet.pause()
    task = await fleet.client.submit("echo", agent=f"{retired.name}@1")
    await fleet.stop(retired)
    await fleet.resume()
    # A copy in the shared queue spares us the wait for a janitor, who would move it there.
    await fleet.publish(task_id=task.id, capability="echo", agent=f"{retired.name}@1")
    await eventually(lambda: fleet.fabric.directory.providers["echo"].awaited_in_vain())
    for command in (["doctor"], ["trace", task.id]):
        assert re.search("@1.* has no live instance", (await fleet.reach(*command)).stdout)
    assert f"reach trace {task.id}" in (await fleet.reach("task", task.id)).stderr


async def test_clients_of_one_process_can_have_different_tokens(fleet, where):
    await fleet.start(echo_agent())
    create = ("token", "create", "--allow", "echo")
    tokens = {name: (await fleet.reach(*create, name)).stdout.strip() for name in ("acme", "globex")}
    async with gateway(where) as served:
        with closing(SyncClient(served.url, token=tokens["acme"])) as blocking:
            assert (await asyncio.to_thread(blocking.submit, "echo")).id.startswith("acme~")
        async with Client(served.url, token=tokens["globex"]) as client:
            assert (await client.submit("echo")).id.startswith("globex~")


async def test_a_token_is_refused_where_nothing_would_check_it():
    with pytest.raises(ConfigError, match="Only a gateway checks a `token`"):
        await Client("memory://open", token="acme's").submit("echo")


async def test_a_task_that_a_worker_takes_while_it_is_listed_by_its_alias_is_listed_once(fleet, monkeypatch):
    await fleet.stop(await fleet.start(echo_agent(aliases=["say"])))
    async with Client(**fleet.where) as late:
        task = await late.submit("say")
    store = await fleet.fabric.store()
    find = store.find

    async def find_and_then_run(query):
        found = await find(query)
        if query.capability == "say":
            assert [record.task_id for record in found] == [task.id]
            await fleet.start(echo_agent(aliases=["say"]))
            await fleet.client.task(task.id).result(30)
        return found

    monkeypatch.setattr(store, "find", find_and_then_run)
    assert [each.status for each in await overview.tasks(fleet.fabric, Query(capability="say"))] == [
        "succeeded"
    ]


async def test_a_fake_context_keeps_the_first_undo_of_a_step_that_is_tried_again_as_a_worker_does():
    ctx = fake_context()

    async def hold(number):
        await ctx.on_failure("hold", "release", {"n": number})
        raise Fail("FULL", "No seat.")

    for number in (1, 2):
        with pytest.raises(Fail, match="No seat"):
            await ctx.step("book", hold, number)
    assert ctx.undos == [("release", {"n": 1})]

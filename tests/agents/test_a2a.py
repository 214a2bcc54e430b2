"""Our tasks over A2A, with its own client, on two gateways."""

import asyncio
import base64
import json

import pytest
from a2a.client.errors import A2AClientError
from a2a.utils import errors

from reach_mq import Agent, Context, Route, Status, Worker
from reach_mq.agents.agent import BuiltinAgent
from tests.agents.conftest import Place
from tests.support import eventually
from tests.support.a2a import message, parts_of, rpc, sdk_client, state, text_after
from tests.support.gateway import gateway

CARD = "/.well-known/agent-card.json"
YES = {"data": {"ok": True}}


def waits_of(task):
    return task["status"]["message"]["parts"][1]["data"]["waits"]


def raw(content, name, **more):
    return {"raw": base64.b64encode(content).decode(), "filename": name, **more}


async def test_the_card_lists_what_is_exposed_and_allowed(fleet):
    skills = {each["id"]: each for each in (await fleet.one.http.get(CARD)).json()["skills"]}
    assert skills["trip.greet"]["examples"] == ["say hello to somebody"]
    assert json.loads(skills["trip.book"]["description"].partition("Params: ")[2])["required"] == ["to"]
    assert "*/*" in skills["trip.copy"]["inputModes"]
    assert not [name for name in skills if name.startswith("reach.")]
    narrow = await fleet.one.http.get(CARD, headers=await fleet.token("narrow", allow=["trip.book"]))
    assert [each["id"] for each in narrow.json()["skills"]] == ["trip.book"]


async def test_text_and_data_become_params_and_the_result_an_artifact(one, travel):
    task = await one.send(message("you", {"data": {"times": 2}}, skill="trip.greet", contextId="chat-1"))
    assert (state(task), parts_of(task)) == ("completed", [{"text": "Hello, you!Hello, you!"}])
    assert travel.did.pop() == ("you", {"context_id": "chat-1"}, None)
    for parts in (
        ["Please book it.", {"data": {"to": {"city": "Oslo"}}}],
        ['{"to": {"city": "Oslo"}}'],
        ['{"city": "Oslo"}'],
    ):
        task = await one.send(message(*parts, skill="trip.book"))
        assert (parts_of(task)[0]["data"]["code"], travel.did.pop()[0]) == ("SK1", Place(city="Oslo"))
    assert parts_of(await one.send(message('{"a": 1}', skill="trip.greet"))) == [{"text": 'Hello, {"a": 1}!'}]


async def test_a_failure_has_its_code(one):
    task = await one.send(message({"data": {"to": {"city": "Atlantis"}}}, skill="trip.book"))
    said, details = task["status"]["message"]["parts"]
    assert (state(task), said["text"]) == ("failed", "NO_SUCH_CITY: Nothing goes there.")
    assert details["data"]["error"]["code"] == "NO_SUCH_CITY"
    assert state(await one.send(message({"data": {"too": 1}}, skill="trip.book"))) == "rejected"


async def test_no_number_is_rounded_and_no_level_lost(one):
    with pytest.raises(errors.InvalidParamsError, match="rounds integers"):
        await one.send(message({"data": {"value": 2**60 + 1}}, skill="trip.echo"))
    for value in (2**60 + 1, json.loads("[" * 60 + "]" * 60)):
        as_text = {"text": json.dumps({"value": value}), "mediaType": "application/json"}
        [part] = parts_of(await one.send(message(as_text, skill="trip.echo")))
        assert (json.loads(part["text"]), part["mediaType"]) == (value, "application/json")
    deepest = json.loads('{"a":' * 24 + "1" + "}" * 24)
    assert (
        parts_of(await one.send(message({"data": {"value": deepest}}, skill="trip.echo")))[0]["data"]
        == deepest
    )


async def test_files_go_both_ways(fleet):
    headers = await fleet.token("scanner", allow=["trip.copy"])
    scanner = await fleet.enter(sdk_client(fleet.one.url, headers))
    _, small = parts_of(await scanner.send(message(raw(b"abc", "C:\\scans\\a.txt"), skill="trip.copy")))
    assert small == raw(b"abc", "copy-of-a.txt", mediaType="text/plain", metadata={"param": "copy"})
    _, large = parts_of(await scanner.send(message(raw(b"abc" * 30_000, "a.bin"), skill="trip.copy")))
    assert (await fleet.other.http.get(large["url"], headers=headers)).content == b"abc" * 30_000
    back = {"url": large["url"], "filename": "b.bin"}
    assert parts_of(await scanner.send(message(back, skill="trip.copy")))[1]["url"] == large["url"]
    stranger = await fleet.enter(
        sdk_client(fleet.one.url, await fleet.token("stranger", allow=["trip.copy"]))
    )
    with pytest.raises(errors.InvalidParamsError, match="not in the storage"):
        await stranger.send(message(back, skill="trip.copy"))
    with pytest.raises(errors.InvalidParamsError, match="fetches no URL"):
        await scanner.send(message({"url": f"{fleet.one.url}/healthz"}, skill="trip.copy"))
    with pytest.raises(errors.InvalidParamsError, match="takes one file"):
        await scanner.send(message(raw(b"a", "a"), raw(b"b", "b"), skill="trip.copy"))


async def test_the_only_skill_takes_a_message_and_what_is_not_exposed_is_out_of_reach(fleet):
    hidden = await fleet.client.submit("trip.hold")
    async with gateway(fleet.where, expose=["trip.greet"]) as served, sdk_client(served.url) as client:
        assert parts_of(await client.send(message("you"))) == [{"text": "Hello, you!"}]
        for skill in ("trip.hold", "trip.*", "reach.callback"):
            with pytest.raises(errors.InvalidParamsError, match="No skill"):
                await client.send(message("Go.", skill=skill))
        for method in (client.get, client.cancel):
            with pytest.raises(errors.TaskNotFoundError):
                await method({"id": hidden.id})
        assert [task["metadata"]["skill"] for task in (await client.list())["tasks"]] == ["trip.greet"]


async def test_routing_by_meaning_picks_among_the_skills(fleet, one):
    router, asked = BuiltinAgent("router"), []

    @router.capability("reach.route")
    async def route(text: str, among: list[str]) -> list[Route]:
        asked.append(among)
        return [Route("trip.greet", text, 0.9)] if "hello" in text else []

    with pytest.raises(errors.InvalidParamsError, match=r"Name one as `skill`.*trip\.greet"):
        await one.send(message("hello"))
    async with Worker(router, **fleet.where):
        await eventually(lambda: fleet.one.app.state.fabric.directory.instances("reach.route"))
        assert parts_of(await one.send(message("hello"))) == [{"text": "Hello, hello!"}]
        with pytest.raises(errors.InvalidParamsError, match="No skill was chosen"):
            await one.send(message("gibberish"))
        headers = await fleet.token("asker", allow=["trip.greet", "trip.book", "reach.route"])
        assert (
            state(await (await fleet.enter(sdk_client(fleet.one.url, headers))).send(message("hello")))
            == "completed"
        )
    assert asked[-1] == ["trip.book", "trip.greet"]


async def test_a_message_that_comes_twice_is_one_task(one, other, travel):
    sent = message("you", skill="trip.greet")
    tasks = [*await asyncio.gather(one.send(sent), other.send(sent)), await one.send(sent)]
    assert (len({task["id"] for task in tasks}), len(travel.did)) == (1, 1)
    assert parts_of(await one.send(sent | {"parts": [{"text": "me"}]})) == [{"text": "Hello, me!"}]


async def test_gateways_take_turns_with_one_task_and_overwrite_nothing(fleet, one, other, travel):
    task = await one.send(message({"data": {"rounds": 3}}, skill="trip.refund"))
    for index, client in enumerate([other, one, other]):
        assert (state(task), task["status"]["message"]["parts"][0]["text"]) == (
            "input_required",
            f"Refund {index}?",
        )
        assert waits_of(await one.get(task)) == waits_of(await other.get(task)) == waits_of(task)
        assert parts_of(task) == [{"text": "Let me ask."}]
        task = await client.send(message({"data": {"ok": True, "days": index * 2}}, task=task))
    assert [each["days"] for each in parts_of(task)[0]["data"]] == [0, 2, 4]
    assert await one.get(task) == await other.get(task) == task
    assert (travel.did, await fleet.client.task(task["id"]).status()) == (["read"], Status.SUCCEEDED)


async def test_an_answer_that_comes_twice_does_not_answer_the_next_question(one, other):
    task = await one.send(message({"data": {"rounds": 2}}, skill="trip.refund"))
    yes = message("yes", task=task)
    for client in (one, other):
        assert waits_of(await client.send(yes))[0]["name"] == "approval-1"
    with pytest.raises(errors.UnsupportedOperationError, match="not waiting for `approval-0`"):
        await one.send(message("yes", task=task, metadata={"wait": "approval-0"}))
    last = message("No.", task=task, metadata={"wait": "approval-1"})
    task = await one.send(last)
    assert await other.send(last) == task
    assert [each["ok"] for each in parts_of(task)[0]["data"]] == [True, False]


async def test_an_unfit_answer_leaves_the_question_open_and_a_child_s_is_answered_through_its_parent(one):
    task = await one.send(message("Go.", skill="trip.cancel"))
    assert waits_of(task)[0]["task_id"] != task["id"]
    for part in ("perhaps", {"data": {"ok": True, "days": 3}}):
        with pytest.raises(errors.InvalidParamsError, match="does not fit"):
            await one.send(message(part, task=task))
    assert state(await one.send(message(YES, task=task))) == "completed"


async def test_among_several_waits_an_answer_names_its_own(fleet, one):
    agent = Agent("board")

    @agent.capability("vote", durable=True)
    async def vote(ctx: Context):
        return await asyncio.gather(ctx.wait("left", type=int), ctx.wait("right"))

    async with Worker(agent, **fleet.where, grace=0):
        await eventually(lambda: fleet.one.app.state.fabric.directory.instances("vote"))
        task = await one.send(message("Go.", skill="vote"))

        async def both():
            return len(waits := waits_of(await one.get(task))) == 2 and waits

        left, _ = await eventually(both)
        with pytest.raises(errors.InvalidParamsError, match=r"Name the wait.*left.*right"):
            await one.send(message("1", task=task))
        await one.send(message("1", task=task, metadata={"wait": left["id"]}))
        assert parts_of(await one.send(message("2", task=task)))[0]["data"] == [1, "2"]


async def test_a_cancel_on_another_gateway_stops_the_handler_and_ends_its_streams(one, other, travel):
    events = one.stream(message("Go.", skill="trip.hold"))
    task = (await anext(events))["task"]
    await eventually(lambda: travel.did)
    assert state(await other.cancel(task)) == state(await one.get(task)) == "canceled"
    assert state([event async for event in events][-1]["statusUpdate"]) == "canceled"
    await eventually(lambda: travel.did == ["began", "stopped"])


async def test_a_task_that_needs_input_can_be_cancelled(one, other):
    task = await one.send(message({"data": {}}, skill="trip.refund"))
    assert state(await other.cancel(task)) == "canceled"
    with pytest.raises(errors.UnsupportedOperationError):
        await one.send(message(YES, task=task))


async def test_a_stream_takes_back_what_a_retry_voids_and_another_gateway_resumes_it(one, other, travel):
    first, seen = one.stream(message("Go.", skill="trip.tell")), []
    while text_after(seen) != "Once, try 1. ":
        seen.append(await anext(first))
    second = other.subscribe(seen[0]["task"])
    resumed = [await anext(second)]
    assert text_after(resumed) == "Once, try 1. "
    travel.gate.set()
    for events, rest in ((seen, first), (resumed, second)):
        assert text_after([*events, *[event async for event in rest]]) == "Once, try 2. The end."
    assert parts_of(await one.get(seen[0]["task"])) == [{"text": "Once, try 2. The end."}]


async def test_a_stream_ends_at_a_question_and_a_subscription_outlasts_it(one, other):
    events = [event async for event in one.stream(message({"data": {}}, skill="trip.refund"))]
    assert (text_after(events), state(*events[-1].values())) == ("Let me ask.", "input_required")
    subscription = other.subscribe(task := events[0]["task"])
    assert state((await anext(subscription))["task"]) == "input_required"
    await one.send(message(YES, task=task))
    *_, result, end = [event async for event in subscription]
    assert (result["artifactUpdate"]["lastChunk"], state(end["statusUpdate"])) == (True, "completed")


async def test_tokens_hold_as_on_rest(fleet, one, travel):
    grants = {"allow": ["trip.greet", "trip.cancel"], "meta": {"tenant": "acme"}}
    headers = await fleet.token("shop", **grants)
    shop = await fleet.enter(sdk_client(fleet.one.url, headers))
    assert (await shop.send(message("you", skill="trip.greet")))["id"].startswith("shop~")
    assert travel.did[0][1]["tenant"] == "acme"
    task = await shop.send(message("Go.", skill="trip.cancel"))
    assert (state(task), waits_of(task)[0]["question"]) == ("input_required", None)
    assert "Refund 0?" not in json.dumps(task)
    for refused in (message(YES, task=task), message("Go.", skill="trip.hold")):
        with pytest.raises(A2AClientError, match="403"):
            await shop.send(refused)
    assert (await rpc(fleet.one, "SendMessage", headers, message=message(YES, task=task)))["error"] == {
        "code": "forbidden",
        "message": "Your token may not send the signal `approval-0` to this task. That needs a --signal grant.",
    }
    await one.send(message(YES, task=task))
    await shop.until(task, "completed")
    granted = await fleet.token("desk", allow=["trip.cancel"], signal=["trip.refund:approval-*"])
    desk = await fleet.enter(sdk_client(fleet.other.url, granted))
    assert state(await desk.send(message(YES, task=await desk.send(message("Go."))))) == "completed"


async def test_a_viewer_reads_and_changes_nothing(fleet, one):
    task = await one.send(message({"data": {}}, skill="trip.refund"))
    viewer = await fleet.enter(sdk_client(fleet.one.url, await fleet.token("eyes", role="viewer")))
    assert (await viewer.list())["tasks"][0]["id"] == (await viewer.get(task))["id"]
    for change in (
        viewer.cancel(task),
        viewer.send(message(YES, task=task)),
        anext(viewer.stream(message("a"))),
    ):
        with pytest.raises(A2AClientError, match="403"):
            await change


async def test_a_gateway_that_stops_gives_a_blocked_caller_its_task(fleet, one, travel):
    sending = asyncio.create_task(one.send(message("Go.", skill="trip.hold")))
    await eventually(lambda: travel.did)
    stream = one.subscribe((await one.list())["tasks"][0])
    await anext(stream)
    fleet.one.app.state.stopping.set()
    assert (await sending)["id"]
    assert [event async for event in stream if state(*event.values()) != "working"] == []
    assert travel.did == ["began"]


@pytest.mark.parametrize("kind", ["sqlite", "redis", "postgres"])
async def test_on_a_broker_and_each_store(where, url_of_store, travel, kind):
    where = where | {"store": url_of_store(kind)}
    async with (
        Worker(travel.agent, **where, grace=0),
        gateway(where) as first,
        gateway(where) as second,
        sdk_client(first.url) as one,
        sdk_client(second.url) as other,
    ):
        task = await one.send(message({"data": {"rounds": 2}}, skill="trip.refund", contextId="c"))
        yes = message(YES, task=task)
        assert waits_of(await other.send(yes)) == waits_of(await one.send(yes))
        listed = await other.list(contextId="c", status="TASK_STATE_INPUT_REQUIRED")
        assert [each["id"] for each in listed["tasks"]] == [task["id"]]
        assert state(await other.send(message(YES, task=task))) == "completed"


async def test_a_message_that_comes_again_while_its_worker_is_away_gives_its_task(fleet, one):
    agent, directory = Agent("slow"), fleet.one.app.state.fabric.directory

    @agent.capability("slow.work", concurrency=1)
    async def work():
        await asyncio.Event().wait()

    async with Worker(agent, **fleet.where, grace=0):
        await eventually(lambda: directory.instances("slow.work"))
        await one.until(await one.send(message("Go.", skill="slow.work"), returnImmediately=True), "working")
        task = await one.send(sent := message("Go.", skill="slow.work"), returnImmediately=True)
    await eventually(lambda: not directory.instances("slow.work"))
    assert await one.send(sent, returnImmediately=True) == task

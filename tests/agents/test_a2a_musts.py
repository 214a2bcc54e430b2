"""Each MUST of A2A 1.0 for a server with this card, under its section's number.

The card offers JSON-RPC and streaming. Those for other bindings, push notifications, extensions, signed and
extended cards, `auth-required` and TLS do not apply to it, beyond the refusals that are tested here.
"""

import asyncio
import re

import httpx
import pytest
from a2a import types
from a2a.utils import errors
from a2a.utils.proto_utils import validate_proto_required_fields
from google.protobuf.json_format import ParseDict

from tests.support import eventually
from tests.support.a2a import VERSION, message, parts_of, rpc, rpc_body, sdk_client, state

CARD = "/.well-known/agent-card.json"


def greeting(text="you", **fields):
    return message(text, skill="trip.greet", **fields)


def holding():
    return message("Go.", skill="trip.hold")


async def code(served, method, headers=None, **params):
    return (await rpc(served, method, headers, **params))["error"]["code"]


def keys_in(data):
    if isinstance(data, dict):
        return [*data, *(key for value in data.values() for key in keys_in(value))]
    return [key for value in data for key in keys_in(value)] if isinstance(data, list) else []


@pytest.fixture
async def ended(one):
    return await one.send(greeting())


async def test_3_1_1_an_ended_task_takes_no_message(fleet, ended):
    for method in ("SendMessage", "SendStreamingMessage"):
        assert await code(fleet.one, method, message=message("more", task=ended)) == -32004


async def test_3_1_1_a_part_that_the_skill_cannot_take_is_an_unsupported_content_type(fleet):
    sent = message({"raw": "YQ==", "mediaType": "image/png"}, skill="trip.greet")
    assert await code(fleet.one, "SendMessage", message=sent) == -32005


async def test_3_1_2_a_stream_begins_with_the_task_and_closes_when_it_ends(one):
    first, *rest = [event async for event in one.stream(greeting())]
    assert list(first) == ["task"]
    assert all(list(event) in (["statusUpdate"], ["artifactUpdate"]) for event in rest)
    assert state(*[first, *rest][-1].values()) == "completed"


async def test_3_1_2_progress_is_told_while_the_task_runs(one):
    async for event in one.stream(holding()):
        if said := event.get("statusUpdate", {}).get("status", {}).get("message"):
            assert (state(event["statusUpdate"]), said["parts"]) == ("working", [{"text": "Half way."}])
            return
    pytest.fail("The stream ended without progress.")


@pytest.mark.parametrize("method", ["GetTask", "CancelTask", "SubscribeToTask"])
async def test_3_1_3_an_unknown_task_is_not_found(fleet, method):
    assert await code(fleet.one, method, id="nothing") == -32001


async def test_3_1_4_a_list_has_artifacts_only_if_asked(fleet, ended):
    [bare] = (await rpc(fleet.one, "ListTasks"))["result"]["tasks"]
    [whole] = (await rpc(fleet.one, "ListTasks", includeArtifacts=True))["result"]["tasks"]
    assert ("artifacts" in bare, whole["artifacts"]) == (False, ended["artifacts"])


async def test_3_1_4_the_last_page_has_an_empty_token(fleet):
    empty = {"tasks": [], "nextPageToken": "", "pageSize": 50, "totalSize": 0}
    assert (await rpc(fleet.one, "ListTasks"))["result"] == empty


async def test_3_1_4_pages_follow_a_cursor_that_new_tasks_do_not_shift(one, other):
    ids = [(await one.send(greeting(str(number))))["id"] for number in range(4)]
    page = await one.list(pageSize=2)
    await one.send(greeting("late"))
    last = await other.list(pageSize=2, pageToken=page["nextPageToken"])
    assert [task["id"] for task in page["tasks"] + last["tasks"]] == ids[::-1]
    assert (page["totalSize"], "nextPageToken" in last) == (4, False)


async def test_3_1_4_the_task_that_changed_last_comes_first(one):
    older = await one.send(message({"data": {}}, skill="trip.refund"))
    newer = await one.send(greeting())
    older = await one.cancel(older)
    assert [task["id"] for task in (await one.list())["tasks"]] == [older["id"], newer["id"]]
    since = older["status"]["timestamp"]
    assert [task["id"] for task in (await one.list(statusTimestampAfter=since))["tasks"]] == [older["id"]]


async def test_3_1_5_an_ended_task_cannot_be_cancelled(fleet, ended):
    assert await code(fleet.one, "CancelTask", id=ended["id"]) == -32002


async def test_3_1_6_an_ended_task_cannot_be_subscribed_to(fleet, ended):
    assert await code(fleet.one, "SubscribeToTask", id=ended["id"]) == -32004


async def test_3_1_6_a_subscription_begins_with_the_task_and_ends_with_it(one, travel):
    task = await one.until(await one.send(holding(), returnImmediately=True), "working")
    events = one.subscribe(task)
    assert await anext(events) == {"task": task}
    travel.gate.set()
    assert state([event async for event in events][-1]["statusUpdate"]) == "completed"


async def test_3_2_2_a_blocking_send_waits_for_the_end_and_has_the_artifacts(one, travel):
    sending = asyncio.create_task(one.send(holding()))
    await eventually(lambda: travel.did)
    assert not sending.done()
    travel.gate.set()
    assert (state(task := await sending), parts_of(task)) == ("completed", [{"text": "done"}])


async def test_3_2_2_a_blocking_send_returns_when_input_is_required(one):
    assert state(await one.send(message({"data": {}}, skill="trip.refund"))) == "input_required"


async def test_3_2_2_a_send_that_does_not_block_returns_while_the_task_runs(one):
    assert state(await one.send(holding(), returnImmediately=True)) in ("submitted", "working")


async def test_3_2_4_no_more_history_than_was_asked_for(fleet, ended):
    assert "history" not in (await rpc(fleet.one, "GetTask", id=ended["id"], historyLength=0))["result"]


@pytest.mark.parametrize("authorization", ["", "Bearer wrong"])
async def test_3_3_2_and_7_4_every_request_is_authenticated(fleet, authorization):
    headers = VERSION | {"Authorization": authorization}
    for response in (
        await fleet.one.http.post("/a2a", json=rpc_body("ListTasks"), headers=headers),
        await fleet.one.http.get(CARD, headers=headers),
    ):
        assert (response.status_code, response.headers["WWW-Authenticate"]) == (401, "Bearer")


async def test_3_3_2_a_missing_permission_is_an_authorization_error(fleet):
    headers = VERSION | await fleet.token("narrow", allow=["trip.book"])
    response = await fleet.one.http.post(
        "/a2a", json=rpc_body("SendMessage", message=greeting()), headers=headers
    )
    assert response.status_code == 403


async def test_3_3_2_and_13_1_another_s_task_looks_like_none(fleet, one):
    task = await one.send(message({"data": {}}, skill="trip.refund", contextId="shared"))
    headers = await fleet.token("stranger", allow=["trip.*"], signal=["trip.refund:*"])
    for method in ("GetTask", "CancelTask", "SubscribeToTask"):
        theirs, none = [
            str(await rpc(fleet.one, method, headers, id=each)) for each in (task["id"], "nothing")
        ]
        assert (theirs.replace(task["id"], "nothing"), "-32001" in none) == (none, True)
    assert await code(fleet.one, "SendMessage", headers, message=message("yes", task=task)) == -32001
    async with sdk_client(fleet.one.url, headers) as stranger:
        own = await stranger.send(greeting(contextId="shared"))
        assert [each["id"] for each in (await stranger.list(contextId="shared"))["tasks"]] == [own["id"]]


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("SendMessage", {}),
        ("SendMessage", {"message": greeting(parts=[])}),
        ("SendMessage", {"message": greeting(parts=[{}])}),
        ("SendMessage", {"message": greeting(messageId="")}),
        ("SendMessage", {"message": greeting(role="ROLE_UNSPECIFIED")}),
        ("SendMessage", {"message": greeting(parts="text")}),
        ("SendMessage", {"message": greeting(parts=[{"data": [1]}])}),
        ("SendMessage", {"message": greeting(), "configuration": {"historyLength": -1}}),
        ("GetTask", {}),
        ("ListTasks", {"pageSize": 101}),
        ("ListTasks", {"pageSize": 0}),
        ("ListTasks", {"pageToken": "nonsense"}),
        ("ListTasks", {"historyLength": -5}),
    ],
)
async def test_3_3_2_input_is_validated_before_anything_runs(fleet, method, params):
    assert await code(fleet.one, method, **params) == -32602
    assert (await fleet.one.http.get("/v1/tasks")).json() == []


async def test_3_3_2_an_error_has_a_code_a_message_and_typed_details(fleet):
    answer = await rpc(fleet.one, "GetTask", id="nothing")
    [details] = answer["error"]["data"]
    assert (answer["id"], answer["error"]["message"].startswith("No task `nothing`")) == (7, True)
    assert (details["@type"].endswith("google.rpc.ErrorInfo"), details["reason"]) == (True, "TASK_NOT_FOUND")


@pytest.mark.parametrize("verb", ["Create", "Get", "List", "Delete"])
async def test_3_3_4_push_notifications_are_refused_as_the_card_says(fleet, ended, verb):
    assert (await fleet.one.http.get(CARD)).json()["capabilities"]["pushNotifications"] is False
    method = f"{verb}TaskPushNotificationConfig{'s' * (verb == 'List')}"
    assert await code(fleet.one, method, taskId=ended["id"], id="a", url=fleet.one.url) == -32003


async def test_3_3_4_a_message_that_asks_for_push_notifications_is_refused(fleet):
    configuration = {"taskPushNotificationConfig": {"url": fleet.one.url}}
    assert await code(fleet.one, "SendMessage", message=greeting(), configuration=configuration) == -32003


async def test_3_3_4_there_is_no_extended_card(fleet):
    assert await code(fleet.one, "GetExtendedAgentCard") == -32004


async def test_3_4_1_a_context_is_generated_and_can_be_continued(one, ended):
    assert (await one.send(greeting(contextId=ended["contextId"])))["contextId"] == ended["contextId"] != ""
    assert (await one.send(greeting()))["contextId"] != ended["contextId"]


async def test_3_4_1_a_context_that_cannot_be_kept_is_refused(one):
    with pytest.raises(errors.InvalidParamsError):
        await one.send(greeting(contextId="c" * 5000))


async def test_3_4_2_each_new_task_has_an_id_of_its_own(one, ended):
    assert (await one.send(greeting()))["id"] != ended["id"]


async def test_3_4_2_a_client_cannot_choose_a_task_s_id(fleet):
    assert await code(fleet.one, "SendMessage", message=greeting(taskId="mine")) == -32001


async def test_3_4_3_the_context_is_inferred_from_the_task(one):
    task = await one.send(message({"data": {}}, skill="trip.refund", contextId="chat"))
    assert (await one.send(message("yes", task=task)))["contextId"] == "chat"


async def test_3_4_3_another_context_than_the_task_s_is_refused(fleet, one):
    task = await one.send(message({"data": {}}, skill="trip.refund"))
    assert await code(fleet.one, "SendMessage", message=message("yes", task=task, contextId="else")) == -32602
    assert state(await one.get(task)) == "input_required"


async def test_3_5_2_all_streams_get_the_same_events_in_order_and_outlast_each_other(one, other, travel):
    task = await one.send(message("Go.", skill="trip.tell"), returnImmediately=True)

    async def is_held():
        return parts_of(await one.get(task)) == [{"text": "Once, try 1. "}]

    await eventually(is_held)
    leaving, *staying = [client.subscribe(task) for client in (one, one, other)]
    for stream in (leaving, *staying):
        await anext(stream)
    await leaving.aclose()
    travel.gate.set()
    first, second = [[event async for event in stream] for stream in staying]
    assert first == second
    texts = [event["artifactUpdate"]["artifact"]["parts"][0]["text"] for event in first[:-1]]
    assert texts == ["Once, ", "try 2. ", "The end."]


@pytest.mark.parametrize(
    ("version", "is_served"), [("1.0", True), ("1.0.7", True), ("", False), ("9.0", False)]
)
async def test_3_6_a_version_is_its_major_and_minor_and_none_is_0_3(fleet, version, is_served):
    answer = await rpc(fleet.one, "ListTasks", {"A2A-Version": version})
    assert answer.get("error", {}).get("code") == (None if is_served else -32009)


async def test_5_5_fields_are_camel_case_and_enums_their_names(fleet):
    task = (await rpc(fleet.one, "SendMessage", message=greeting()))["result"]["task"]
    assert [key for key in keys_in([task, (await fleet.one.http.get(CARD)).json()]) if "_" in key] == []
    assert task["status"]["state"] == "TASK_STATE_COMPLETED"


async def test_5_6_times_are_iso_8601_in_utc(ended):
    assert re.fullmatch(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d+)?Z", ended["status"]["timestamp"])


async def test_5_7_what_is_sent_has_its_required_fields(fleet, one):
    validate_proto_required_fields(ParseDict((await fleet.one.http.get(CARD)).json(), types.AgentCard()))
    for sent in (
        greeting(),
        message({"data": {}}, skill="trip.refund"),
        message("Nowhere", skill="trip.book"),
    ):
        events = [ParseDict(event, types.StreamResponse()) async for event in one.stream(sent)]
        assert events
        for event in events:
            validate_proto_required_fields(event)


async def test_8_the_card_names_its_binding_its_url_and_its_scheme(fleet):
    card = (await fleet.other.http.get(CARD)).json()
    interface = {"url": f"{fleet.other.url}/a2a", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    assert card["supportedInterfaces"] == [interface]
    assert card["securitySchemes"] == {"token": {"httpAuthSecurityScheme": {"scheme": "Bearer"}}}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (b"{broken", -32700),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "GetTask", "params": {"id": NaN}}', -32700),
        (b'{"id": 1, "method": "GetTask"}', -32600),
        (b'{"jsonrpc": "2.0", "id": 1, "method": "Nothing"}', -32601),
    ],
)
async def test_9_3_and_9_5_json_rpc_s_own_errors(fleet, body, expected):
    assert (await fleet.one.http.post("/a2a", content=body, headers=VERSION)).json()["error"][
        "code"
    ] == expected


async def test_9_1_and_9_2_streams_are_server_sent_events_and_headers_have_any_case(fleet):
    body = rpc_body("SendStreamingMessage", message=greeting())
    async with httpx.AsyncClient(headers=fleet.master | {"a2a-VERSION": "1.0"}) as http:
        response = await http.post(f"{fleet.one.url}/a2a", json=body)
    assert response.headers["Content-Type"].startswith("text/event-stream")
    assert re.match(r'data: \{.*"jsonrpc": ?"2.0"', response.text)

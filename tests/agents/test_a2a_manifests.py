"""Outside agents on the fabric, against A2A's own server."""

import asyncio
from contextlib import asynccontextmanager

import pytest
from a2a.types import Message, Part, Role
from starlette.responses import Response
from starlette.routing import Route

from reach_mq import Client, ConfigError, File, Status, Worker
from reach_mq.manifest import a2a_task
from reach_mq.manifest.build import file_agent
from reach_mq.manifest.document import Document
from reach_mq.manifest.model import Manifest
from reach_mq.protocol.a2a_parts import data_part
from tests.support import eventually, free_port
from tests.support.a2a import sdk_server
from tests.support.durable_shop import suspend_soon, suspended
from tests.support.gateway import Receiver, problem


def agent_of(**keys):
    document = Document(
        "partner.yaml", {"name": "partner", "route_key": "partner.ask", "backoff_ms": 1} | keys
    )
    return file_agent(document.validate(Manifest), document)


@pytest.fixture
def partner(namespace, monkeypatch, tmp_path):
    """Gives a client of a fabric on which the manifest with these keys runs."""
    suspend_soon(monkeypatch)
    monkeypatch.setenv("REACH_FILES_URL", str(tmp_path / "own-files"))

    @asynccontextmanager
    async def running(**keys):
        url = f"memory://{namespace}-outer"
        async with Worker(agent_of(**keys), url=url, grace=0), Client(url) as client:
            yield client

    return running


async def shouting(context, updater):
    await updater.begin()
    await updater.start_work()
    await updater.add_artifact([Part(text=context.get_user_input().upper())], artifact_id="a")
    await updater.add_artifact([Part(text="!")], artifact_id="a", append=True)
    await updater.complete()


async def asking(context, updater):
    if not context.current_task:
        await updater.begin()
    if context.get_user_input() in ("Book a flight.", "Somewhere"):
        await updater.requires_input(updater.new_agent_message([Part(text="Where to?")]))
    else:
        await updater.add_artifact([data_part({"to": context.get_user_input(), "seats": 2})])
        await updater.complete()


async def next_wait(task, name):
    async def is_open():
        return [wait for wait in await task.waits() if wait.name == name]

    return (await eventually(is_open))[0]


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON"])
async def test_text_goes_out_and_the_artifact_is_the_result(partner, monkeypatch, binding):
    monkeypatch.setenv("KEY", "k3y")
    keys = {"skill": "help", "headers": {"Authorization": "Bearer ${KEY}"}}
    async with sdk_server(shouting, binding=binding) as outside, partner(a2a=outside.url, **keys) as client:
        assert (await client.call("partner.ask", {"text": "hello"})).unwrap() == "HELLO!"
        assert [(each.name, each.text_param) for each in await client.discover("partner")] == [
            ("partner.ask", "text")
        ]
    assert (outside.messages[0]["metadata"], outside.headers["authorization"]) == (
        {"skill": "help"},
        "Bearer k3y",
    )
    assert outside.headers["a2a-version"] == "1.0"


async def test_an_agent_may_answer_with_a_message(partner):
    async def chatting(context, updater):
        await updater.queue.enqueue_event(
            Message(message_id="m", role=Role.ROLE_AGENT, parts=[Part(text="Hi.")])
        )

    async with (
        sdk_server(chatting) as outside,
        partner(a2a=f"{outside.url}/.well-known/agent-card.json") as client,
    ):
        for tenant in ("acme", "acme", "other"):
            meta = {"context_id": "chat", "tenant": tenant}
            assert (await client.call("partner.ask", {"text": "hello"}, meta=meta)).unwrap() == "Hi."
    first, second, third = [each["contextId"] for each in outside.messages]
    assert first == second != third


async def test_its_questions_are_waits_and_no_message_is_sent_twice(partner):
    async with sdk_server(asking) as outside, partner(a2a=outside.url) as client:
        task = await client.submit("partner.ask", {"text": "Book a flight."})
        for name, answer in (("input-1", "Somewhere"), ("input-2", "Oslo")):
            assert (await next_wait(task, name)).question == "Where to?"
            await (await suspended(task)).signal(name, answer)
        assert (await task.result()).unwrap() == {"to": "Oslo", "seats": 2}
    assert [each["parts"][0]["text"] for each in outside.messages] == ["Book a flight.", "Somewhere", "Oslo"]
    assert outside.cancelled == []


async def test_a_cancel_reaches_the_outside_task_even_while_ours_is_parked(partner):
    async with sdk_server(asking) as outside, partner(a2a=outside.url) as client:
        task = await client.submit("partner.ask", {"text": "Book a flight."})
        await next_wait(task, "input-1")
        assert await (await suspended(task)).cancel() is Status.CANCELLED
        await eventually(lambda: outside.cancelled)


async def test_a_slow_agent_holds_no_slot(partner, monkeypatch):
    monkeypatch.setattr(a2a_task, "WATCH_SECONDS", 0.05)
    monkeypatch.setattr(a2a_task, "FIRST_NAP", 1.1)
    gate = asyncio.Event()

    async def slow(context, updater):
        await updater.begin()
        await updater.start_work(updater.new_agent_message([Part(text="Thinking.")]))
        await gate.wait()
        await updater.complete(updater.new_agent_message([Part(text="42")]))

    async with sdk_server(slow) as outside, partner(a2a=outside.url) as client:
        task = await suspended(await client.submit("partner.ask", {"text": "Why?"}))
        gate.set()
        assert ((await task.result()).unwrap(), len(outside.messages)) == ("42", 1)


@pytest.mark.parametrize(("ending", "code"), [("failed", "a2a_failed"), ("reject", "a2a_rejected")])
async def test_its_failure_is_ours(partner, ending, code):
    async def failing(context, updater):
        await updater.begin()
        await getattr(updater, ending)(updater.new_agent_message([Part(text="No seats.")]))

    async with sdk_server(failing) as outside, partner(a2a=outside.url) as client:
        error = (await client.call("partner.ask", {"text": "Book."})).error
    assert (error.code, error.message, len(outside.messages)) == (code, "No seats.", 1)


async def test_files_go_out_with_their_content_and_come_back_only_from_the_agent_s_own_host(partner):
    content = b"scan " * 20_000

    async def copying(context, updater):
        await updater.begin()
        scan = context.message.parts[-1]
        parts = [
            Part(raw=scan.raw, filename="copy.bin"),
            Part(url=f"{outside.url}/receipt", filename="r.txt"),
        ]
        await updater.add_artifact([*parts, Part(url=f"{elsewhere.url}/secret")])
        await updater.complete()

    routes = [Route("/receipt", lambda _: Response(b"paid"))]
    async with (
        Receiver() as elsewhere,
        sdk_server(copying, routes=routes) as outside,
        partner(a2a=outside.url) as client,
    ):
        reply = await client.call(
            "partner.ask", {"text": "Copy.", "doc": File.from_bytes(content, "a.bin"), "n": 2}
        )
        copy, receipt, link = reply.unwrap(tuple[File, File, dict])
        assert (await copy.read(), await receipt.read(), receipt.name) == (content, b"paid", "r.txt")
    assert (link, elsewhere.connections) == ({"url": f"{elsewhere.url}/secret"}, 0)
    assert outside.messages[0]["parts"][1]["data"]["n"] == 2


async def test_a_card_cannot_send_the_headers_elsewhere(partner):
    async with (
        Receiver() as elsewhere,
        sdk_server(shouting, interface=elsewhere.url) as outside,
        partner(a2a=outside.url, headers={"X-Key": "hush"}) as client,
    ):
        error = (await client.call("partner.ask", {"text": "hello"})).error
    assert (error.code, elsewhere.url in error.message, elsewhere.connections) == ("a2a_no_card", True, 0)


async def test_trouble_with_the_card_is_named_without_the_url(partner):
    async with Receiver(statuses=[503, 401]) as refusing, partner(a2a=f"{refusing.url}/?key=hush") as client:
        reply = await client.call("partner.ask", {"text": "hello"})
    assert (reply.error.message, reply.attempts) == (
        "The agent's card answered 401. Check `a2a` and `headers`.",
        2,
    )
    async with partner(a2a=f"http://127.0.0.1:{free_port()}/hush", retries=1, repeatable=False) as client:
        reply = await client.call("partner.ask", {"text": "hello"})
    assert (reply.attempts, "hush" in reply.model_dump_json(), reply.error.code != "outcome_unknown") == (
        2,
        False,
        True,
    )


@pytest.mark.parametrize(("repeatable", "code"), [(True, None), (False, "outcome_unknown")])
async def test_a_message_that_may_have_arrived_is_sent_again_only_if_repeatable(partner, repeatable, code):
    ids = []

    class Breaking(Route):
        def matches(self, scope):
            return super().matches(scope if not ids else {**scope, "path": "/"})

    async def break_once(request):
        ids.append((await request.json())["params"]["message"]["messageId"])
        return Response(status_code=502)

    routes = [Breaking("/rpc", break_once, methods=["POST"])]
    async with (
        sdk_server(shouting, routes=routes) as outside,
        partner(a2a=outside.url, repeatable=repeatable) as client,
    ):
        reply = await client.call("partner.ask", {"text": "hello"})
    assert (reply.error and reply.error.code) == code
    assert [each["messageId"] for each in outside.messages] == (ids if repeatable else [])


async def test_one_fabric_calls_another(partner, fleet):
    keys = {"skill": "trip.refund", "headers": fleet.master}
    async with partner(a2a=fleet.one.url, **keys) as client:
        task = await client.submit("partner.ask", {"text": "Go.", "rounds": 2})
        assert (await next_wait(task, "input-1")).question == "Refund 0?"
        await task.signal("input-1", {"ok": "perhaps"})
        assert "does not fit" in (await next_wait(task, "input-2")).question
        await task.signal("input-2", {"ok": True})
        assert (await next_wait(task, "input-3")).question == "Refund 1?"
        await task.signal("input-3", "no")
        assert [each["ok"] for each in (await task.result()).unwrap()] == [True, False]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"a2a": "partner.example"}, "must be a URL"),
        ({"a2a": "http://127.0.0.1:9", "endpoint": "http://127.0.0.1:9"}, "either `endpoint` or `a2a`"),
        ({"a2a": "http://127.0.0.1:9", "durable": False}, "always durable"),
        ({"a2a": "http://127.0.0.1:9", "isolate": True}, "`isolate` is for a `handler`"),
        ({"endpoint": "http://127.0.0.1:9", "skill": "help"}, "Give its URL as `a2a`"),
    ],
)
def test_mistakes_are_refused_at_the_start(keys, said):
    with pytest.raises(ConfigError, match=said):
        agent_of(**keys)


async def test_it_cannot_be_registered_over_the_network(fleet):
    response = await fleet.one.http.post(
        "/v1/agents", json={"name": "p", "route_key": "p", "a2a": fleet.one.url}
    )
    assert (problem(response), "reach worker" in response.text) == ((422, "invalid_config"), True)


async def test_an_answer_never_reaches_a_question_that_has_taken_the_place_of_its_own(partner, fleet):
    async with partner(a2a=fleet.one.url, skill="trip.refund", headers=fleet.master) as client:
        task = await client.submit("partner.ask", {"text": "Go.", "rounds": 2})
        await next_wait(task, "input-1")
        [theirs] = (await fleet.one.http.get("/v1/waits")).json()
        await fleet.client.task(theirs["task_id"]).signal("approval-0", {"ok": False})
        await next_wait(fleet.client.task(theirs["task_id"]), "approval-1")
        await task.signal("input-1", "yes")
        assert (await next_wait(task, "input-2")).question == "Refund 1?"
        await task.signal("input-2", "no")
        assert [each["ok"] for each in (await task.result()).unwrap()] == [False, False]


async def test_a_file_that_cannot_be_fetched_at_first_has_no_message_sent_again(partner):
    async def linking(context, updater):
        link = Part(url=f"{outside.url}/receipt")
        await updater.queue.enqueue_event(Message(message_id="m", role=Role.ROLE_AGENT, parts=[link]))

    statuses = [429, 200]
    routes = [Route("/receipt", lambda _: Response(b"paid", statuses.pop(0)))]
    async with (
        sdk_server(linking, routes=routes) as outside,
        partner(a2a=outside.url, repeatable=False) as client,
    ):
        assert await (await client.call("partner.ask", {"text": "Pay."})).unwrap(File).read() == b"paid"
    assert len(outside.messages) == 1


async def test_several_skills_of_one_agent_and_a_url_that_stays_out_of_the_logs(partner, caplog):
    caplog.set_level("INFO")
    skills = [{"route_key": f"partner.{name}", "skill": name} for name in ("book", "cancel")]
    async with sdk_server(shouting) as outside:
        url = outside.url.replace("//", "//me:hush@") + "?key=hush"
        async with partner(a2a=url, route_key=[], capabilities=skills) as client:
            assert (await client.call("partner.cancel", {"text": "a"})).unwrap() == "A!"
    assert (outside.messages[0]["metadata"], outside.headers["authorization"]) == (
        {"skill": "cancel"},
        "Basic bWU6aHVzaA==",
    )
    # The access log is the outside agent's own.
    ours = [each.getMessage() for each in caplog.records if each.name != "uvicorn.access"]
    assert any("/rpc" in line for line in ours)
    assert not [line for line in ours if "hush" in line]

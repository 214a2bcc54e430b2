"""What a caller's token reaches: its capabilities, its space, its signals and its files."""

import asyncio
import json
from contextlib import AsyncExitStack
from types import SimpleNamespace
from typing import Annotated

import httpx
import httpx2
import mcp
import pytest
from mcp.client.streamable_http import streamable_http_client
from pydantic import AfterValidator

from reach_mq import Agent, Client, Context, File, ReachError, Worker
from reach_mq.admin import controls, dead, tokens
from reach_mq.server import authenticator
from tests.support import Proxy, eventually
from tests.support.durable_shop import suspend_soon
from tests.support.gateway import Receiver, gateway, problem

MASTER = "s3cret"
LARGE = b"a contract " * 10_000


@pytest.fixture
def shop(monkeypatch):
    suspend_soon(monkeypatch)
    agent = Agent("shop", calls=["*"])
    shop = SimpleNamespace(agent=agent, keys=[], began=[], gate=asyncio.Event(), broken=True)

    @agent.capability("text.echo")
    async def echo(ctx: Context, text: str = ""):
        shop.keys.append(ctx.idempotency_key)
        return {"text": text, "meta": ctx.meta, "run": len(shop.keys)}

    @agent.capability("text.chat", group_by="room")
    async def chat(ctx: Context, room: str):
        shop.began.append(ctx.task_id)
        await shop.gate.wait()

    async def order(ctx: Context):
        task = await ctx.submit("pay.card", idempotency_key="order-1", task_id="payment-1")
        return task.id, (await task.result()).unwrap()

    agent.capability("text.order")(order)
    agent.capability("text.order_durably", durable=True)(order)

    @agent.capability("pay.card")
    async def card(ctx: Context):
        shop.keys.append(ctx.idempotency_key)
        return len(shop.keys)

    @agent.capability("text.refund", durable=True)
    async def refund(ctx: Context):
        await ctx.step("score", lambda: "fraud score 0.9")
        return await ctx.wait("address"), (await ctx.call("pay.approve")).unwrap()

    @agent.capability("pay.approve", durable=True)
    async def approve(ctx: Context):
        return await ctx.wait("approval", question="Refund?")

    def check_even(number):
        assert number % 2 == 0
        return number

    @agent.capability("text.even", durable=True)
    async def even(ctx: Context):
        await ctx.wait("number", type=Annotated[int, AfterValidator(check_even)])
        await ctx.sleep("rest", 600)

    @agent.capability("text.hold")
    async def hold(ctx: Context):
        shop.began.append(ctx.task_id)
        await shop.gate.wait()

    @agent.capability("text.fragile", retries=0)
    async def fragile(ctx: Context):
        shop.keys.append(ctx.idempotency_key)
        if shop.broken:
            raise ValueError("broken")

    @agent.capability("text.double")
    async def double(doc: File) -> File:
        return File.from_bytes(await doc.read() * 2)

    return shop


@pytest.fixture
async def teams(memory, shop, tmp_path, monkeypatch):
    """`await teams.add(name, **grants)` gives an HTTP client with a new token, and its `secret`."""
    monkeypatch.setenv("REACH_FILES_URL", str(tmp_path / "files"))
    async with AsyncExitStack() as stack:
        enter = stack.enter_async_context
        await enter(Worker(shop.agent, **memory, grace=0))
        served = await enter(gateway(memory, api_token=MASTER))
        served.fabric = served.app.state.fabric

        async def add(name, **grants):
            secret = await tokens.create(served.fabric, name, **{"allow": ["text.*"]} | grants)
            headers = {"Authorization": f"Bearer {secret}"}
            http = await enter(httpx.AsyncClient(base_url=served.url, headers=headers, timeout=60))
            http.secret = secret
            return http

        served.add, served.red, served.blue = add, await add("red"), await add("blue")
        yield served


def send(http, capability, params=None, wait=30, **options):
    return http.post(f"/v1/tasks?wait={wait}", json={"capability": capability, "params": params, **options})


async def call(*arguments, **options):
    return (await send(*arguments, **options)).json()


async def test_a_caller_discovers_and_calls_only_what_it_is_allowed(teams, shop):
    await controls.set_alias(teams.fabric, "text.pay", "pay.card")
    await controls.set_alias(teams.fabric, "say", "text.echo")
    listed = (await teams.red.get("/v1/capabilities")).json()
    assert {each["name"].split(".")[0] for each in listed} == {"text"}
    for name in ("pay.card", "pay.cart", "text.pay", "reach.route", "Not a name"):
        response = await send(teams.red, name)
        assert problem(response) == (403, "forbidden")
        assert "Did you mean `pay" not in response.text
    for name in ("pay.*", "text.card"):
        response = await send(teams.red, name)
        assert (problem(response), "pay.card" in response.text) == ((404, "capability_not_found"), False)
    assert problem(await send(teams.red, "text.echo", topic="audit")) == (403, "forbidden")
    assert shop.keys == []
    assert (await call(teams.red, "say"))["capability"] == "text.echo"
    narrow = await teams.add("narrow", allow=["text.echo"])
    assert {(await call(narrow, "*"))["capability"] for _ in range(20)} == {"text.echo"}
    assert problem(await send(await teams.add("idle", allow=[]), "text.echo")) == (403, "forbidden")


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_the_same_holds_over_mcp(teams, shop, mode):
    http = await teams.add("host", allow=["text.echo"], meta={"tenant": "acme"})
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {http.secret}"}) as signed,
        mcp.Client(
            streamable_http_client(f"{teams.url}/mcp", http_client=signed), mode=mode, cache=None
        ) as host,
    ):
        assert [tool.name for tool in (await host.list_tools()).tools] == ["text.echo"]
        with pytest.raises(mcp.MCPError, match=r"No tool `pay.card`.$"):
            await host.call_tool("pay.card")
        result = await host.call_tool("text.echo")
    assert json.loads(result.content[0].text)["meta"] == {"tenant": "acme"}
    assert [each["task_id"] for each in (await http.get("/v1/tasks")).json()] == [
        result.meta["reach-mq/task_id"]
    ]


async def test_the_token_s_meta_overrides_the_request_s(teams):
    http = await teams.add("acme", meta={"tenant": "acme", "_key": "hush"})
    reply = await call(http, "text.echo", meta={"tenant": "zeta", "user": "7"})
    assert reply["result"]["meta"] == {"tenant": "acme", "user": "7", "_key": "hush"}
    crowded = await send(http, "text.echo", meta={str(number): "" for number in range(15)})
    assert (problem(crowded), "hush" in crowded.text) == ((422, "invalid_config"), False)


async def test_another_token_s_task_answers_as_an_unknown_one_does(teams):
    child_id, _ = (await call(teams.blue, "text.order"))["result"]
    running = [(await call(http, "text.refund", wait=0))["task_id"] for http in (teams.red, teams.http)]
    for method, path in [
        ("GET", ""),
        ("GET", "/reply"),
        ("GET", "/events"),
        ("DELETE", ""),
        ("POST", "/signals/address"),
    ]:
        unknown = await teams.blue.request(method, f"/v1/tasks/nothing{path}")
        assert problem(unknown) == (404, "task_not_found")
        for task_id in running + ([] if method == "POST" else [child_id]):
            response = await teams.blue.request(method, f"/v1/tasks/{task_id}{path}")
            assert (response.status_code, response.text) == (404, unknown.text.replace("nothing", task_id))
    assert [each["capability"] for each in (await teams.blue.get("/v1/tasks")).json()] == ["text.order"]
    assert (await teams.blue.get("/v1/tasks", params={"key": running[0]})).json() == []

    async def waits():
        response = await teams.red.get(f"/v1/tasks/{running[0]}")
        return response.json()["waits"] and response

    assert "fraud" not in (await eventually(waits)).text
    assert (await teams.red.delete(f"/v1/tasks/{running[0]}")).json()["status"] == "cancelled"


@pytest.mark.parametrize("name", ["k", "k" * 200], ids=["short", "longest"])
async def test_keys_and_ids_are_apart_and_a_space_outlives_its_token(teams, shop, name):
    senders = teams.red, teams.blue, teams.http
    replies = [
        await call(http, "text.echo", {"text": str(id(http))}, idempotency_key=name, task_id=name)
        for http in senders
    ]
    assert [reply["result"]["run"] for reply in replies] == [1, 2, 3]
    assert len({reply["task_id"] for reply in replies}) == 3
    assert (shop.keys, replies[2]["task_id"]) == ([f"red~{name}", f"blue~{name}", name], name)

    await tokens.revoke(teams.fabric, "red")
    successor = await teams.add("red")
    for task_id in (name, replies[0]["task_id"]):
        found = (await successor.get(f"/v1/tasks/{task_id}")).json()
        assert (found["result"]["run"], found["idempotency_key"]) == (1, name)
    again = await call(successor, "text.echo", {"text": str(id(teams.red))}, idempotency_key=name)
    assert (again["replayed"], len((await successor.get(f"/v1/tasks?key={name}")).json())) == (True, 2)

    # Neither a token nor a task without one gets there by spelling the prefix.
    spelt = {"params": {"text": str(id(teams.red))}, "idempotency_key": f"red~{name}"}
    assert (await call(teams.blue, "text.echo", **spelt))["result"]["run"] == 4
    assert (await call(teams.http, "text.echo", **spelt))["error"]["code"] == "idempotency_conflict"


@pytest.mark.parametrize("capability", ["text.order", "text.order_durably"])
async def test_children_inherit_the_space(teams, shop, capability):
    results = [(await call(http, capability))["result"] for http in (teams.red, teams.blue, teams.http)]
    assert results == [["red~payment-1", 1], ["blue~payment-1", 2], ["payment-1", 3]]
    assert shop.keys == ["red~order-1", "blue~order-1", "order-1"]


async def test_groups_are_apart(teams, shop):
    ids = [
        (await call(http, "text.chat", {"room": "a"}, wait=0))["task_id"]
        for http in (teams.red, teams.red, teams.blue)
    ]
    await eventually(lambda: len(shop.began) == 2)
    assert set(shop.began) == {ids[0], ids[2]}
    assert [each["group"] for each in (await teams.red.get("/v1/tasks?group=a")).json()] == ["a", "a"]


async def test_a_replay_stays_in_the_space_with_its_key(teams, shop):
    failed = await call(teams.red, "text.fragile")
    await eventually(lambda: dead.letters(teams.fabric))
    shop.broken = False
    [handled] = await dead.replay(teams.fabric, None)
    assert (await teams.red.get(f"/v1/tasks/{handled.new_task_id}/reply?wait=30")).json()[
        "status"
    ] == "succeeded"
    assert problem(await teams.blue.get(f"/v1/tasks/{handled.new_task_id}")) == (404, "task_not_found")
    assert (await call(teams.red, "text.fragile", idempotency_key=failed["task_id"]))["replayed"]
    assert shop.keys == [failed["task_id"]] * 2


async def test_a_customer_cannot_approve_their_own_refund(teams):
    customer = await teams.add("customer", signal=["text.refund:address"])
    lead = await teams.add("lead", signal=["text.*:address", "pay.approve:approval"])
    approver = await teams.add("approver", allow=[], signal_any=["pay.approve:approval"])

    def signal(http, task_id, name):
        return http.post(f"/v1/tasks/{task_id}/signals/{name}", json={"data": name})

    async def waits(http):
        return (await http.get("/v1/waits")).json()

    task_id = (await call(customer, "text.refund", wait=0))["task_id"]
    assert problem(await signal(customer, task_id, "approval")) == (403, "forbidden")
    assert [each["name"] for each in await eventually(lambda: waits(customer))] == ["address"]
    assert await waits(approver) == await waits(lead) == []
    assert (await signal(customer, task_id, "address")).is_success
    [wait] = await eventually(lambda: waits(approver))
    assert (wait["capability"], wait["question"], await waits(customer)) == ("pay.approve", "Refund?", [])
    assert problem(await signal(customer, wait["task_id"], "approval")) == (403, "forbidden")
    [seen] = (await customer.get(f"/v1/tasks/{task_id}")).json()["waits"]
    assert (seen["task_id"], seen["name"], seen["question"]) == (wait["task_id"], "approval", None)
    for response in (
        await signal(lead, wait["task_id"], "approval"),
        await signal(approver, wait["task_id"], "other"),
        await approver.get(f"/v1/tasks/{wait['task_id']}"),
    ):
        assert problem(response) == (404, "task_not_found")
    assert (await signal(approver, wait["task_id"], "approval")).is_success
    assert (await customer.get(f"/v1/tasks/{task_id}/reply?wait=30")).json()["result"] == [
        "address",
        "approval",
    ]

    own = (await call(lead, "text.refund", wait=0))["task_id"]
    await signal(lead, own, "address")

    async def below():
        return [each for each in await waits(lead) if each["task_id"] != own]

    assert (await signal(lead, (await eventually(below))[0]["task_id"], "approval")).is_success


async def test_a_listed_wait_is_answered_although_the_token_has_used_the_same_id(teams):
    finance = await teams.add("finance", allow=["pay.*"], signal_any=["pay.approve:approval"])
    for http in (teams.http, finance):
        await call(http, "pay.approve", wait=0, task_id="refund-1")
    assert (await finance.post("/v1/tasks/refund-1/signals/approval")).json()["task_id"] == "refund-1"


async def test_an_approver_answers_from_the_command_line(teams, offline_reach):
    approver = await teams.add("approver", allow=[], signal_any=["pay.approve:approval"])
    task_id = (await call(teams.http, "pay.approve", wait=0))["task_id"]

    async def waits():
        return (await approver.get("/v1/waits")).json()

    await eventually(waits)
    arguments = "signal", "--url", teams.url, task_id, "approval", "ok=true"
    done = await asyncio.to_thread(offline_reach.run, *arguments, env={"REACH_API_TOKEN": approver.secret})
    assert (done.returncode, done.stderr) == (0, "`approval` is answered.\n")
    assert (await teams.http.get(f"/v1/tasks/{task_id}/reply?wait=30")).json()["result"] == {"ok": True}


async def test_a_refused_signal_leaves_a_wait_its_place_and_a_taken_one_unlists_it(teams):
    async def waits():
        return (await teams.http.get("/v1/waits")).json()

    task_id = (await call(teams.http, "text.even", wait=0))["task_id"]
    before = await eventually(waits)
    path = f"/v1/tasks/{task_id}/signals/number"
    assert problem(await teams.http.post(path, json={"data": 1})) == (422, "invalid_params")
    assert await eventually(waits) == before
    await teams.http.post(path, json={"data": 2})

    async def is_unlisted():
        return not await (await teams.fabric.store()).line("waits", 10)

    await eventually(is_unlisted)


async def test_files_are_apart(teams):
    sent = (await teams.red.post("/v1/files", content=LARGE)).json()
    async with Receiver() as receiver:
        await send(teams.red, "text.double", {"doc": sent}, wait=0, callback_url=receiver.url)
        made = (await eventually(lambda: receiver.requests))[0].json["result"]
    unknown = await teams.blue.get(f"/v1/files/{'0' * 64}")
    refund = (await call(blue := await teams.add("green", signal=["*:*"]), "text.refund", wait=0))["task_id"]
    for reference, content in ((sent, LARGE), (made, LARGE * 2)):
        assert (await teams.red.get(f"/v1/files/{reference['digest']}")).content == content
        foreign = await blue.get(f"/v1/files/{reference['digest']}")
        assert (foreign.status_code, foreign.text) == (
            410,
            unknown.text.replace("0" * 64, reference["digest"]),
        )
        for given in (reference, reference | {"data": None}):
            assert problem(await send(blue, "text.double", {"doc": given})) == (410, "file_gone")
        signalled = await blue.post(f"/v1/tasks/{refund}/signals/address", json={"data": [reference]})
        assert problem(signalled) == (410, "file_gone")


async def test_the_python_client_works_with_a_token(teams, monkeypatch):
    await teams.blue.post("/v1/files", content=LARGE)
    monkeypatch.setenv("REACH_API_TOKEN", teams.red.secret)
    async with Client(teams.url) as client:
        task = await client.submit("text.double", {"doc": File.from_bytes(LARGE)}, task_id="mine")
        assert task.id == (await task.result()).task_id == "red~mine"
        assert await (await client.task("mine").result()).unwrap(File).read() == LARGE * 2
        assert (await client.call("pay.card")).error.code == "forbidden"
        with pytest.raises(ReachError, match="--signal"):
            await task.signal("go")


async def test_a_revocation_reaches_every_gateway_and_ends_open_requests(teams, memory, shop):
    async with gateway(memory, api_token=MASTER) as other:
        task_id = (await call(teams.red, "text.chat", {"room": "a"}, wait=0))["task_id"]
        waiting = asyncio.create_task(teams.red.get(f"{other.url}/v1/tasks/{task_id}/reply?wait=3600"))
        async with teams.red.stream("GET", f"/v1/tasks/{task_id}/events") as events:
            await eventually(lambda: other.app.state.authenticator._under_way)
            await tokens.revoke(teams.fabric, "red")
            assert await events.aread() == b""
        assert problem(await waiting) == (401, "unauthorized")
        for url in (teams.url, other.url):
            assert problem(await teams.red.get(f"{url}/v1")) == (401, "unauthorized")
            assert (await teams.blue.get(f"{url}/v1")).is_success
    assert (await teams.http.get(f"/v1/tasks/{task_id}")).json()["status"] == "running"


async def test_a_gateway_that_cannot_ask_the_store_lets_no_named_token_in(memory, redis_server):
    with Proxy(redis_server.url) as proxy:
        async with gateway(
            memory | {"store": proxy.url, "namespace": memory["url"][9:]}, api_token=MASTER
        ) as served:
            headers = {"Authorization": f"Bearer {await tokens.create(served.app.state.fabric, 'red')}"}
            assert (await served.http.get("/v1", headers=headers)).is_success
            proxy.refuse()

            async def refused():
                return (await served.http.get("/v1", headers=headers)).status_code == 503

            await eventually(refused)
            assert (await served.http.get("/v1")).is_success


async def test_what_is_revoked_or_signed_out_while_a_gateway_lacks_the_store_holds(
    memory, redis_server, shop, monkeypatch
):
    monkeypatch.setattr(authenticator, "STALE", 0)
    monkeypatch.setattr(authenticator, "STORE_PATIENCE", 1)
    where = memory | {"store": redis_server.url, "namespace": memory["url"][9:]}
    with Proxy(redis_server.url) as proxy:
        async with (
            Worker(shop.agent, **where, grace=0),
            gateway(where, api_token=MASTER) as near,
            gateway(where | {"store": proxy.url}, api_token=MASTER) as far,
            Client(**where) as client,
        ):
            fabric, body = near.app.state.fabric, {"capability": "text.hold"}
            headers = [
                {"Authorization": f"Bearer {await tokens.create(fabric, name, allow=['*'])}"} for name in "ab"
            ]
            calls = [
                asyncio.create_task(far.http.post("/v1/tasks?wait=60", json=body, headers=each))
                for each in headers
            ]
            await eventually(lambda: len(shop.began) == 2)
            cookie = {
                "Authorization": "",
                "Cookie": f"reach_session={far.app.state.authenticator.new_cookie(None)}",
            }
            proxy.refuse()
            await tokens.revoke(fabric, "a")
            shop.gate.set()
            for task_id in shop.began:
                await client.task(task_id).result()
            assert "signed out here" in (await far.http.post("/console/sign-out", headers=cookie)).text
            assert (await far.http.get("/", headers=cookie)).status_code == 401
            proxy.resume()
            assert [(await each).status_code for each in calls] == [401, 200]

            async def is_out():
                return (await near.http.get("/", headers=cookie)).status_code == 401

            await eventually(is_out)


async def test_a_gateway_that_asks_for_no_token_still_holds_one_to_its_grants(served):
    secret = await tokens.create(served.app.state.fabric, "red")
    for offered, status in ((secret, 403), (secret[:-8] + "0" * 8, 401), ("left over", 200)):
        response = await served.http.get("/v1/queues", headers={"Authorization": f"Bearer {offered}"})
        assert response.status_code == status


def test_the_commands(offline_reach, tmp_path):
    def token(*arguments):
        return offline_reach.run("token", *arguments, env={"REACH_STORE_URL": f"sqlite:///{tmp_path}/s.db"})

    made = token("create", "acme", "--allow", "text.*", "--signal", "refund:ok", "--meta", "_key=hush")
    secret = made.stdout.strip()
    assert tokens.is_named_token(secret)
    assert not any(secret.encode() in path.read_bytes() for path in tmp_path.glob("s.db*"))
    assert token("list").stdout.split()[7:13] == ["CREATED", "acme", "caller", "text.*", "refund:ok", "-"]
    [listed] = json.loads(token("list", "--json").stdout)
    assert (listed["meta"], "hash" in listed) == ({"_key": "***"}, False)
    for arguments, said in [
        (["create", "acme"], "revoke acme"),
        (["create", "a~b"], "not a token's name"),
        (["create", "b", "--allow", "a,b"], "Repeat the option"),
        (["create", "b", "--signal", "approval"], "CAPABILITY:NAME"),
        (["create", "b", "--role", "viewer", "--allow", "*"], "only a caller"),
        (["revoke", "acne"], "Did you mean `acme`?"),
        (["revoke", secret], "No token"),
    ]:
        refused = token(*arguments)
        assert (refused.returncode > 0, said in refused.stderr, refused.stdout) == (True, True, ""), arguments
        assert secret[6:30] not in refused.stderr
    assert token("revoke", "acme").returncode == 0
    assert json.loads(token("list", "--json").stdout) == []

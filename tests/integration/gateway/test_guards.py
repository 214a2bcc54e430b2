"""Who may use the gateway, and whom it may call. Every server here is the test's own, on loopback."""

import asyncio
import hmac
import re
import socket
import ssl

import httpx
import pytest
import trustme

from reach_mq import Client, ReachError
from reach_mq.server.app import create_app
from reach_mq.server.config import GatewaySettings
from reach_mq.server.outbound import AllowList, Outbound
from tests.support import eventually
from tests.support.gateway import Receiver, gateway, problem

ADD = {"capability": "math.add", "params": {"a": 1}}


async def test_the_token_guards_every_route_but_healthz(working, shop):
    async with (
        gateway(working, api_token="s3cret") as served,
        httpx.AsyncClient(base_url=served.url) as stranger,
    ):
        paths = (await served.http.get("/openapi.json")).json()["paths"]
        routes = [(method, re.sub(r"{\w+}", "x", path)) for path in paths for method in paths[path]]
        routes.remove(("get", "/healthz"))
        routes += [("post", "/mcp"), ("get", "/metrics"), ("get", "/openapi.json"), ("get", "/consoles")]
        for offer in (None, "Bearer", "Bearer s3cre", "Bearer s3crets", "Basic s3cret", "Bearer ü".encode()):
            for method, path in routes:
                headers = {"Authorization": offer} if offer else {}
                response = await stranger.request(method, path, json=ADD, headers=headers)
                assert problem(response) == (401, "unauthorized"), (offer, path)
        assert response.headers["WWW-Authenticate"] == "Bearer"
        assert (await stranger.get("/healthz")).json() == {"status": "ok"}
        assert "math.add" not in (await stranger.get("/", follow_redirects=True)).text
        assert shop.runs == []
        named = await served.http.post("/v1/tasks?wait=30", json=ADD, headers={"Host": "reach.example"})
        assert named.json()["status"] == "succeeded"


async def test_the_client_sends_the_token_and_names_it_when_it_is_wrong(working, monkeypatch):
    async with gateway(working, api_token="s3cret") as served:
        client = Client(served.url)
        with pytest.raises(ReachError, match="REACH_API_TOKEN"):
            await client.call("math.add", {"a": 1})
        await client.close()
        monkeypatch.setenv("REACH_API_TOKEN", "s3cret\n")
        async with Client(served.url) as client:
            assert (await client.call("math.add", {"a": 1})).ok


async def test_the_token_is_compared_in_constant_time_and_at_one_length(memory, monkeypatch):
    compared, compare = [], hmac.compare_digest
    monkeypatch.setattr(
        hmac, "compare_digest", lambda a, b: compared.append((len(a), len(b))) or compare(a, b)
    )
    async with gateway(memory, api_token="s3cret") as served:
        visitors = [
            await served.app.state.authenticator.by_secret(offer) for offer in ("", "s3cret", "x" * 999)
        ]
    assert list(map(bool, visitors)) == [False, True, False]
    assert compared == [(32, 32)] * 3


async def test_without_a_token_no_web_page_can_drive_the_gateway(served, shop):
    port = httpx.URL(served.url).port
    for headers in [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Origin": f"http://127.0.0.1:{port + 1}"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Dest": "image"},
        {"Host": "page.example"},
        {"Host": f"127.0.0.1.page.example:{port}"},
        {"Host": "page.example", "Origin": "http://page.example", "Sec-Fetch-Site": "same-origin"},
    ]:
        for method, path in [("POST", "/v1/tasks"), ("GET", "/v1/tasks"), ("POST", "/mcp")]:
            response = await served.http.request(method, path, json=ADD, headers=headers)
            assert problem(response) == (403, "forbidden"), (headers, path)
        page = await served.http.get("/", headers=headers)
        assert (page.status_code, "Overview</h1>" in page.text) == (403, False), headers
    assert (await served.http.get("/v1/tasks")).json() == []
    for headers in [{"Origin": served.url}, {"Host": f"localhost:{port}"}, {"Host": f"[::1]:{port}"}]:
        assert (await served.http.post("/v1/tasks", json=ADD, headers=headers)).status_code == 202


@pytest.mark.parametrize(
    "rest",
    [
        b"Content-Length: 1000000000\r\n\r\n",
        b"Transfer-Encoding: chunked\r\n\r\n" + b"%x\r\n%b\r\n" % (70_000, b" " * 70_000),
    ],
    ids=["declared", "chunked"],
)
async def test_a_body_over_the_limit_is_refused_before_it_has_ended(memory, rest):
    async with gateway(memory, max_message_bytes=1024) as served:
        for path in (b"/v1/tasks", b"/mcp", b"/console/sign-in"):
            reader, writer = await asyncio.open_connection("127.0.0.1", httpx.URL(served.url).port)
            writer.write(b"POST %b HTTP/1.1\r\nHost: localhost\r\n%b" % (path, rest))
            answer = await asyncio.wait_for(reader.readuntil(b"</html>" if b"console" in path else b"}}"), 30)
            writer.close()
            assert answer.startswith(b"HTTP/1.1 413")
            assert b"over the limit" in answer
            assert b"console" in path or b'"too_large"' in answer


async def test_the_client_gets_too_large_from_a_gateway_with_a_lower_limit(working):
    async with gateway(working, max_message_bytes=1024) as served, Client(served.url) as client:
        for size in (2_000, 100_000, 4_000_000):
            reply = await client.call("echo", {"chunks": ["x" * size]}, timeout=30)
            assert (reply.status, reply.error.code) == ("rejected", "too_large")


async def test_no_outside_caller_reaches_the_callback_capability(served):
    fabric = served.app.state.fabric
    async with Receiver() as receiver:
        forged = {"params": {"url": receiver.url, "reply": {"task_id": "x", "status": "succeeded"}}}

        async def send(name):
            return await served.http.post("/v1/tasks?wait=30", json=forged | {"capability": name})

        assert problem(await send("reach.callback")) == (403, "forbidden")
        assert problem(await send("reach.*")) == (404, "capability_not_found")
        alias = await served.http.put("/v1/aliases/hook", json={"capability": "reach.callback"})
        assert problem(alias) == (403, "forbidden")
        # A binding that someone has added in the broker's own UI.
        await fabric.transport.declare([fabric.topology.name_binding("hook", "reach.callback")])
        assert (await send("hook")).json()["error"]["code"] == "forbidden"
        assert receiver.connections == 0


@pytest.fixture
def dns(monkeypatch):
    """Names and their addresses. No other name resolves, so nothing leaves this machine."""
    names, real = {"localhost": ["127.0.0.1"]}, socket.getaddrinfo

    def resolve(host, port, family=0, type=0, proto=0, flags=0):
        name = host.decode() if isinstance(host, bytes) else host
        addresses = names.get(name, [name])
        return [e for a in addresses for e in real(a, port, family, type, proto, socket.AI_NUMERICHOST)]

    monkeypatch.setattr(socket, "getaddrinfo", resolve)
    return names


async def test_urls_outside_the_allow_list_are_refused_however_they_are_spelt(working, dns):
    dns["inner.test"] = ["127.0.0.1"]
    async with (
        gateway(working, outbound_allow="127.0.0.2") as served,
        Receiver("127.0.0.1") as barred,
        Receiver("127.0.0.2") as allowed,
    ):
        hosts = ["127.0.0.1", "localhost", "inner.test", "2130706433", "127.1", "[::ffff:127.0.0.1]"]
        for host in [*hosts, "127.0.0.2@127.0.0.1", "unknown.test"]:
            url = f"http://{host}:{barred.port}/"
            task = await served.http.post("/v1/tasks", json=ADD | {"callback_url": url})
            agent = await served.http.post(
                "/v1/agents", json={"name": "a", "route_key": "a", "endpoint": url}
            )
            assert problem(task) == problem(agent) == (403, "forbidden"), host
        assert "REACH_OUTBOUND_ALLOW" in task.json()["error"]["message"]

        async with Client(**working) as client:  # past the gateway's door
            await client.submit("math.add", {"a": 1}, callback_url=barred.url)
        (letter,) = await eventually(lambda: dead_letters(served))
        assert "REACH_OUTBOUND_ALLOW" in letter["error"]["message"]

        await served.http.post("/v1/tasks", json=ADD | {"callback_url": allowed.url})
        await eventually(lambda: allowed.requests)
        assert barred.connections == 0


async def dead_letters(served):
    return (await served.http.get("/v1/dead")).json()


async def test_a_name_that_changes_its_address_after_the_check_gets_no_connection(working, shop, dns):
    dns["hooks.test"] = ["127.0.0.2"]
    async with gateway(working, outbound_allow="127.0.0.2") as served, Receiver("127.0.0.1") as barred:
        url = f"http://hooks.test:{barred.port}/"
        task = await served.http.post("/v1/tasks", json={"capability": "hold", "callback_url": url})
        agent = await served.http.post("/v1/agents", json={"name": "a", "route_key": "a", "endpoint": url})
        assert (task.status_code, agent.status_code) == (202, 201)
        dns["hooks.test"] = ["127.0.0.1"]
        shop.gate.set()
        await eventually(lambda: dead_letters(served))
        reply = (await served.http.post("/v1/tasks?wait=30", json={"capability": "a"})).json()
        assert "may not call `hooks.test` (127.0.0.1)" in reply["error"]["message"]
        assert barred.connections == 0


async def test_of_a_names_addresses_only_the_allowed_one_is_used_and_no_redirect_or_proxy(
    working, dns, monkeypatch
):
    dns["hooks.test"] = ["127.0.0.1", "127.0.0.2"]
    async with (
        Receiver("127.0.0.1") as barred,
        Receiver("127.0.0.2", barred.port, statuses=[307], headers=f"Location: {barred.url}\r\n") as allowed,
    ):
        monkeypatch.setenv("HTTP_PROXY", barred.url)
        async with gateway(working, outbound_allow="127.0.0.2/32", callback_patience=0) as served:
            await served.http.post(
                "/v1/tasks", json=ADD | {"callback_url": f"http://hooks.test:{barred.port}"}
            )
            (letter,) = await eventually(lambda: dead_letters(served))
        assert "No redirect is followed" in letter["error"]["message"]
        assert (len(allowed.requests), barred.connections) == (1, 0)


async def test_tls_still_verifies_the_name(dns, tmp_path, monkeypatch):
    dns["hooks.test"] = dns["other.test"] = ["127.0.0.2"]
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("hooks.test").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
    async with (
        Receiver("127.0.0.2", tls=tls) as receiver,
        httpx.AsyncClient(transport=Outbound(AllowList("127.0.0.2"))) as http,
    ):
        assert (await http.post(f"https://hooks.test:{receiver.port}", json=1)).json() == 1
        with pytest.raises(httpx.ConnectError, match="CERTIFICATE_VERIFY_FAILED"):
            await http.post(f"https://other.test:{receiver.port}", json=1)


async def allows(allowed, host):
    """Only the decision: nothing connects."""
    try:
        return bool(await allowed.addresses(host))
    except ReachError:
        return False


@pytest.mark.parametrize(
    ("text", "host", "verdict"),
    [
        ("Hooks.Test. , 10.0.0.0/8,", "hooks.test", True),
        ("*.test", "hooks.test", True),
        ("*.hooks.test", "hooks.test", False),
        ("oks.test", "hooks.test", False),
        ("192.0.2.0/24", "hooks.test", True),
        ("localhost", "localhost", True),
        ("*.test", "inner.test", False),
        ("*.test", "link.test", False),
        ("0.0.0.0/0", "0.0.0.0", False),
    ],
)
async def test_names_patterns_and_networks(dns, text, host, verdict):
    dns.update({"hooks.test": ["192.0.2.1"], "inner.test": ["127.0.0.1"], "link.test": ["fe80::1"]})
    assert await allows(AllowList(text), host) is verdict


async def test_an_empty_list_means_loopback_and_only_while_the_gateway_listens_there(memory):
    settings = GatewaySettings.load(**memory, api_token="s3cret")
    local, public = (create_app(settings, host).state.allowed for host in ("127.0.0.1", "0.0.0.0"))
    assert [await allows(local, "127.0.0.1"), await allows(local, "192.0.2.1")] == [True, False]
    assert not await allows(public, "127.0.0.1")


@pytest.mark.parametrize(
    ("name", "value", "hint"),
    [
        ("outbound_allow", "https://hooks.test", "without scheme or port"),
        ("outbound_allow", "10.0.0.1/8", "not a name or a network"),
        ("outbound_allow", "*", "not a name or a network"),
        ("webhook_secret", "my secret words, quite long ones", "base64"),
        ("webhook_secret", "whsec_c2hvcnQ=", "16 bytes"),
        ("api_token", "  ", "printable ASCII"),
    ],
)
def test_a_wrong_setting_is_refused_with_the_fix(name, value, hint):
    with pytest.raises(ReachError, match=f"REACH_{name.upper()}.*{hint}") as raised:
        GatewaySettings.load(**{name: value})
    assert name == "outbound_allow" or value not in raised.value.message


@pytest.mark.parametrize("path", ["/healthz", "/console/sign-in"])
async def test_the_paths_that_need_no_token_take_only_a_small_body(served, path):
    assert (await served.http.post(path, content=b"x" * 70_000)).status_code == 413

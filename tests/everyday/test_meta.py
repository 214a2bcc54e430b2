"""`meta`, and `keep_params`."""

import html
import json
import logging

import pytest

from reach_mq import Agent, Client, ConfigError, Context, Fail, Retry, Status, SyncContext, TaskError
from reach_mq.admin import dead
from reach_mq.protocol.log import Line
from reach_mq.testing import Fabric, fake_context
from reach_mq.transport.base import Message
from tests.support import eventually
from tests.support.gateway import Receiver, gateway, problem

META = {"tenant": "acme", "_token": "s3cret"}
GONE = {"kind": "reach.file", "digest": "0" * 64, "size": 1}


def shop():
    agent = Agent("shop", calls=["*"])
    agent.runs = []

    @agent.capability("show", keep_params=True)
    def show(ctx: SyncContext, n: int = 0) -> dict:
        agent.runs.append(ctx.meta)
        ctx.meta["tenant"] = "changed"
        ctx.log.info("showing")
        return {"tenant": ctx.meta.get("tenant"), "keys": sorted(ctx.meta)}

    @agent.capability("parent")
    async def parent(ctx: Context, added: list[dict]) -> list:
        replies = [await ctx.call("show", meta=meta, step="one") for meta in added]
        return [reply.result or reply.error.code for reply in replies]

    @agent.capability("broken")
    async def broken(ctx: Context, fails: int) -> None:
        agent.runs.append(ctx.meta)
        if len(agent.runs) <= fails:
            raise KeyError

    return agent


async def test_children_inherit_it_and_may_add_keys_but_change_none():
    async with Fabric(shop()) as fabric:
        added = [{"user": "ada", "tenant": "acme"}, {"tenant": "other"}, {"_token": "mine"}]
        reply = await fabric.client.call("parent", {"added": added}, meta=META)
    assert reply.result == [
        {"tenant": "acme", "keys": ["_token", "tenant", "user"]},
        "forbidden",
        "forbidden",
    ]


async def test_a_parent_can_make_the_same_call_for_several_tenants():
    async with Fabric(shop()) as fabric:
        reply = await fabric.client.call("parent", {"added": [{"tenant": "a"}, {"tenant": "b"}]})
    assert [each["tenant"] for each in reply.result] == ["a", "b"]


@pytest.mark.parametrize("other", [{"tenant": "other"}, None])
async def test_a_key_or_an_id_belongs_to_one_tenant(other):
    async with Fabric(agent := shop()) as fabric:
        client = fabric.client
        first = await client.call("show", idempotency_key="k", meta=META)
        again = await client.call("show", idempotency_key="k", meta={"tenant": "acme", "user": "ada"})
        refused = await client.call("show", idempotency_key="k", meta=other)
        assert (again.replayed, refused.error.code, refused.result) == (True, "idempotency_conflict", None)
        assert first.task_id not in refused.error.message and len(agent.runs) == 1

        await client.submit("show", task_id="mine", meta=META)
        with pytest.raises(TaskError, match="idempotency_conflict"):
            await client.submit("show", task_id="mine", meta=other)
        assert (await client.task("mine").result()).ok


@pytest.mark.parametrize(
    ("meta", "said"),
    [
        ({str(n): "" for n in range(17)}, "at most 16"),
        ({"_token": "s3cret" + "货" * 1362}, "4,098 bytes and the limit is 4,096"),
        ({"n": 3}, "meta.n: Input should be a valid string"),
        ({"": "x"}, "a key is empty"),
        ("tenant=acme", "valid dictionary"),
    ],
)
async def test_wrong_meta_is_refused_before_anything_is_sent(meta, said):
    async with Fabric(shop()) as fabric:
        with pytest.raises(ConfigError, match=said) as error:
            await fabric.client.call("show", meta=meta)
        assert "s3cret" not in str(error.value) and fabric.calls("show") == []
        assert (await fabric.client.call("show", meta={str(n): "x" * 254 for n in range(16)})).ok


async def test_a_fake_context_has_it_and_passes_it_to_stubs():
    async def child(ctx: Context):
        return ctx.meta

    ctx = fake_context(meta=META, capability="it", stubs={"child": child})
    assert (ctx.meta, ctx.capability) == (META, "it")
    assert (await ctx.call("child", meta={"user": "ada"})).result == META | {"user": "ada"}


@pytest.mark.in_memory
@pytest.mark.parametrize(
    ("meta", "seen"), [({"tenant": "acme"}, {"tenant": "acme"}), ({"n": [1]}, {}), (3, {})]
)
async def test_a_foreign_producers_meta_is_used_if_it_fits_and_otherwise_ignored_as_ever(fleet, meta, seen):
    agent = await fleet.start(shop())
    await fleet.publish("show", task_id="t", meta=meta)
    assert await eventually(lambda: agent.runs) == [seen]


async def test_it_is_shown_and_found_everywhere_but_its_private_keys_nowhere(fleet, where, caplog, tmp_path):
    caplog.set_level(logging.DEBUG, "reach_mq")
    agent = await fleet.start(shop())
    flags = ["--meta", "tenant=acme", "--meta", "_token=s3cret"]
    await fleet.reach("submit", "show", "n=7", "--task-id", "mine", *flags)
    await fleet.client.task("mine").result()
    await fleet.client.call("show", meta={"tenant": "other"})
    assert agent.runs[0] == META

    lines = [record.msg for record in caplog.records if isinstance(record.msg, Line)]
    ours = [line for line in lines if line.get("task_id") == "mine"]
    assert {line["event"] for line in ours} == {"showing", "task ended"}
    assert all(line["meta"] == {"tenant": "acme"} for line in ours)

    listed = (await fleet.reach("tasks", "--meta", "tenant=acme", "--json")).stdout
    assert [(t["task_id"], t["meta"], t["params"]) for t in json.loads(listed)] == [
        ("mine", {"tenant": "acme"}, None)
    ]
    shown = [
        listed,
        (await fleet.reach("task", "mine")).stdout,
        (await fleet.reach("trace", "mine", "--json")).stdout,
    ]
    assert '{"n":7}' in shown[1]
    async with gateway(where) as served:

        async def found():
            return (
                "mine" in (page := await served.http.get("/console/tasks?q=tenant=acme")).text and page.text
            )

        assert (await eventually(found)).count("/console/task?id=") == 1
        for path in ("/console/task?id=mine", "/v1/tasks?meta=tenant=acme", "/v1/traces/mine"):
            shown.append((await served.http.get(path)).text)
    assert '"n": 7' in html.unescape(shown[3])
    assert all("acme" in text for text in shown)
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("store.db*")).decode(errors="replace")
    assert "s3cret" not in "".join([*shown, caplog.text, repr(fleet.events), stored])


async def test_the_consoles_form_sends_meta(fleet, where):
    agent = await fleet.start(shop())
    async with gateway(where) as served:
        await served.http.post("/console/try", data={"name": "show", "meta": '{"tenant": "acme"}'})
    assert await eventually(lambda: agent.runs) == [{"tenant": "acme"}]


async def test_the_console_offers_to_replay_without_meta_that_is_lost(fleet, where):
    agent = await fleet.start(shop())
    task_id = (await fleet.client.call("broken", {"fails": 1}, meta=META)).task_id
    await eventually(lambda: dead.letters(fleet.fabric, ids=[task_id]))
    await (await fleet.fabric.store()).keep_for_replay(task_id, None)
    async with gateway(where) as served:
        form = {"id": task_id, "capability": "broken", "action": "replay"}
        page = (await served.http.post("/console/dead", data=form, follow_redirects=True)).text
        assert 'value="force"' in page and "--force" not in page
        await served.http.post("/console/dead", data=form | {"action": "force"})
    await eventually(lambda: agent.runs[-1] == {"tenant": "acme"})


async def test_a_dead_letter_hides_private_keys_and_its_replay_still_has_them(fleet, where):
    agent = await fleet.start(shop())
    reply = await fleet.client.call("broken", {"fails": 2}, meta=META)
    for _ in ("the task", "its first replay"):
        delivery = await eventually(
            lambda: fleet.fabric.transport.pull(fleet.fabric.topology.dead_queue("broken"))
        )
        assert b"acme" in delivery.message.body and b"s3cret" not in delivery.message.body
        delivery.requeue()
        await eventually(lambda: fleet.depth("dead.broken"))
        assert "s3cret" not in (await fleet.reach("task", reply.task_id, "--json")).stdout
        (handled,) = await dead.replay(fleet.fabric, [reply.task_id])
        assert (await (await fleet.fabric.store()).record(reply.task_id)).private_meta is None
        reply = await fleet.client.task(handled.new_task_id).result()
    assert (reply.ok, agent.runs) == (True, [META] * 3)


@pytest.mark.in_memory
async def test_a_replay_whose_private_keys_have_gone_with_the_record_needs_force(fleet):
    agent = await fleet.start(shop())
    reply = await fleet.client.call("broken", {"fails": 1}, meta=META)
    await (await fleet.fabric.store()).change(lambda ledger: ledger.run('DELETE FROM "$.tasks"'))
    (kept,) = await dead.replay(fleet.fabric, [reply.task_id])
    assert kept.outcome == "kept" and "`_token`" in kept.reason
    (forced,) = await dead.replay(fleet.fabric, [reply.task_id], force=True)
    assert (await fleet.client.task(forced.new_task_id).result()).ok and agent.runs[1] == {"tenant": "acme"}


@pytest.mark.in_memory
async def test_it_passes_through_a_gateway_and_its_public_part_reaches_an_http_agent(fleet, where):
    agent = await fleet.start(shop())
    async with gateway(where) as served, Client(served.url) as client, Receiver() as service:
        assert (await client.call("show", meta=META)).ok and agent.runs == [META]
        wrong = await served.http.post("/v1/tasks", json={"capability": "show", "meta": {"n": 3}})
        assert problem(wrong) == (422, "invalid_config")

        offer = {"name": "remote", "route_key": "remote", "endpoint": service.url}
        (await served.http.post("/v1/agents", json=offer)).raise_for_status()
        assert (await client.call("remote", meta=META | {"note": "a b&\r\n货"})).ok
    assert service.requests[0].headers["reach-meta"] == "tenant=acme&note=a%20b%26%0D%0A%E8%B4%A7"


@pytest.mark.in_memory
async def test_params_are_kept_only_where_asked_and_from_the_submit_on(fleet):
    await fleet.start(shop())
    store = await fleet.fabric.store()
    queued = await fleet.client.submit("show", {"n": 1}, delay=3600)
    called = await fleet.client.call("show", {"n": 2})
    refused = await fleet.client.call("show", {"n": "two"})
    other = await fleet.client.call("parent", {"added": []})
    ids = [queued.id, called.task_id, refused.task_id, other.task_id]
    assert [(await store.record(each)).params for each in ids] == [{"n": 1}, {"n": 2}, {"n": "two"}, None]
    assert refused.status is Status.REJECTED


async def test_the_key_of_a_child_that_failed_goes_to_no_other_users_call():
    agent, failures = Agent("a", calls=["*"]), iter([Fail("busy")])

    @agent.capability("mail")
    async def mail(ctx: Context) -> str:
        if error := next(failures, None):
            raise error
        return ctx.meta["user"]

    @agent.capability("all")
    async def everyones(ctx: Context, step: str | None = None) -> list:
        replies = [await ctx.call("mail", meta={"user": user}, step=step) for user in ("ann", "bob")]
        if not replies[0].ok:
            raise Retry
        return [reply.result or reply.error.code for reply in replies]

    async with Fabric(agent) as fabric:
        assert (await fabric.client.call("all")).result == ["ann", "bob"]
        assert (await fabric.client.call("all", {"step": "one"})).result == ["ann", "idempotency_conflict"]


@pytest.mark.in_memory
@pytest.mark.parametrize("options", [{"agent": "nobody"}, {"params": {"n": GONE}}])
async def test_a_refused_submit_does_not_end_another_tenants_task_with_that_id(fleet, options):
    await fleet.start(shop())
    task = await fleet.client.submit("show", task_id="order-1", meta=META, delay=3600)
    with pytest.raises(TaskError):
        await fleet.client.submit("show", task_id="order-1", meta={"tenant": "other"}, **options)
    assert await task.status() is Status.QUEUED


@pytest.mark.in_memory
async def test_a_letter_that_another_has_wrapped_whole_is_shown_without_private_keys(fleet):
    agent = await fleet.start(shop())
    body = json.dumps({"params": {}, "meta": META})
    letter = {
        "type": "dead_letter",
        "task_id": "t",
        "capability": "show",
        "error": {"code": "x"},
        "body": body,
    }
    await fleet.fabric.transport.declare(fleet.fabric.topology.dead("show"))
    await fleet.fabric.transport.publish(
        Message("", fleet.fabric.topology.dead_queue("show"), json.dumps(letter).encode())
    )
    (shown,) = await dead.letters(fleet.fabric, bodies=True)
    assert "acme" in shown.body and "s3cret" not in shown.body
    await dead.replay(fleet.fabric, ["t"])
    assert await eventually(lambda: agent.runs) == [META]

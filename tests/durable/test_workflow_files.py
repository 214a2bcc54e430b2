"""Workflow files and manifests that wait, sleep and undo."""

import asyncio
import sys
from collections import defaultdict

import pytest

from reach_mq import Context, Fail, ReachError, Status
from reach_mq.testing import Fabric
from reach_mq.workflows import plan, run
from reach_mq.workflows.files import load_agent
from tests.support import eventually

DAY = 86400


@pytest.fixture
def load(tmp_path):
    def load(text, name="job"):
        (tmp_path / "flow.yaml").write_text(f"workflow: {name}\n{text}", encoding="utf-8")
        return load_agent(tmp_path / "flow.yaml")

    return load


def record(site, *names):
    """Capabilities that note their params, and give them back."""
    for name in names:

        async def handler(ctx: Context, **params):
            site.did.append((ctx.capability, *params.values()))
            return params

        site.agent.capability(name, concurrency=64)(handler)


APPROVAL = """
timeout_ms: 60000
nodes:
  - {node_id: quote, route_key: quote}
  - node_id: boss
    wait: approval
    question: {text: "Pay this?", amount: quote.output.amount, note: {ref: payload.note, default: none}}
    schema: {ok: {type: boolean, required: true}, by: {default: nobody}, pin: {}}
    mask: pin
    stop_if: {ref: boss.output.ok, equals: false, code: DECLINED}
  - {node_id: pay, route_key: pay, input_from: boss.output.by}
"""


async def test_a_run_is_parked_until_its_signal_and_another_worker_goes_on(site, load):
    record(site, "quote", "pay")
    await site.start(site.agent, load(APPROVAL))
    task = await site.submit(params={"amount": 250})
    await site.suspended(task, "signal approval")
    [wait] = await task.waits()
    assert wait.question == {"text": "Pay this?", "amount": 250, "note": "none"}
    with pytest.raises(ReachError, match="ok: must have type 'boolean'"):
        await task.signal("approval", {"ok": "yes"})
    await site.stop()
    await site.start(site.agent, load(APPROVAL))
    await task.signal("approval", {"ok": True, "pin": "1234"})
    assert (await task.result(30)).unwrap()["boss"] == {"ok": True, "by": "nobody", "pin": "***"}
    assert site.did == [("quote", 250), ("pay", "nobody")]

    progress = [each.data for each in await site.store.updates(task.id, 0, 100) if each.kind == "progress"]
    assert [each["message"] for each in progress] == [
        "quote: running",
        "quote: succeeded",
        "boss: waiting",
        "boss: succeeded",
        "pay: running",
        "pay: succeeded",
    ]


@pytest.mark.parametrize(
    ("keys", "name", "question"),
    [
        ("wait: go", "go", None),
        ("wait: true, question: 'Is payload.n fine?'", "ask", "Is payload.n fine?"),
        ("wait: , question: payload.n", "ask", 7),
        ("wait: {question: {ref: payload.gone, default: 0}, schema: {type: boolean}}", "ask", 0),
        ("wait: {name: 批准}, question: {value: payload.n}", "批准", "payload.n"),
        ("wait: go, question: {ref: payload.n, options: [a, b]}", "go", {"ref": 7, "options": ["a", "b"]}),
    ],
)
async def test_each_form_of_a_wait(load, keys, name, question):
    async with Fabric(load(f"nodes: [{{node_id: ask, {keys}}}]"), clock="manual") as fabric:
        task = await fabric.client.submit("job", {"n": 7})
        await fabric.advance(0)
        assert [(wait.name, wait.question) for wait in await task.waits()] == [(name, question)]
        await task.signal(name, True)
        assert (await task.result(30)).unwrap() == {"ask": True}


async def test_a_question_that_is_too_large_fails_its_node(load):
    async with Fabric(load("nodes: [{node_id: ask, wait: go, question: payload.text}]")) as fabric:
        error = (await fabric.client.call("job", {"text": "x" * 2**20})).error
    assert (error.code, error.details) == ("too_large", {"node": "ask"})


async def test_parallel_waits_sleeps_and_calls_are_parked_together(site, load, monkeypatch):
    monkeypatch.setattr(run, "FOR_EACH_WINDOW", 2)
    outer = """
nodes:
  - {node_id: legal, wait: true}
  - {node_id: pause, sleep_ms: 86400000}
  - {node_id: strict, route_key: inner, for_each: {value: [1, 2, 3]}}
  - {node_id: lenient, route_key: inner, for_each: {value: [4, 5, 6]}, on_error: skip}
"""
    await site.start(load(outer), load("nodes: [{node_id: a, wait: go, question: payload.item}]", "inner"))
    task = await site.submit()

    async def asked(*questions):
        return {wait.question for wait in await task.waits()} == {None, *questions}

    await eventually(lambda: asked(1, 2, 4, 5))
    await site.suspended(task, "sleep pause")
    for wait in await task.waits():
        if wait.question in (1, 4):
            await site.client.task(wait.task_id).signal("go")
    await eventually(lambda: asked(2, 3, 5, 6))
    await site.suspended(task, "signal legal")


REMINDER = """
timeout_ms: 60000
nodes:
  - {node_id: first, wait: approval, timeout_ms: 86400000, on_error: skip}
  - {node_id: remind, route_key: remind, condition: {ref: first.output, exists: false}}
  - {node_id: second, wait: approval, after: remind, timeout_ms: 5184000000, schema: {type: string}}
  - {node_id: cool, sleep_ms: 3600000, after: second}
"""


@pytest.mark.parametrize("days", [0, 2])
async def test_a_timeout_may_be_skipped_and_the_signal_awaited_again(load, days):
    async with Fabric(load(REMINDER), clock="manual") as fabric:
        fabric.stub("remind", "sent")
        task = await fabric.client.submit("job")
        await fabric.advance(days * DAY)
        await task.signal("approval", "yes")
        await fabric.advance(3599)
        assert not await task.waits()
        assert await task.status() is Status.WAITING
        await fabric.advance(1)
        result = (await task.result(30)).unwrap()
        assert len(fabric.calls("remind")) == bool(days)
    timeout = {"first": {"code": "wait_timeout", "message": "No signal `approval` came in time."}}
    before = {"remind": "sent", "_errors": timeout} if days else {"first": "yes"}
    assert result == {**before, "second": "yes", "cool": None}


async def test_a_signal_that_an_earlier_node_took_must_fit_the_later_one(load):
    async with Fabric(load(REMINDER)) as fabric:
        task = await fabric.client.submit("job")
        await task.signal("approval", 5)
        error = (await task.result(30)).error
    assert (error.code, error.details) == ("invalid_value", {"node": "second"})


async def test_a_timeout_fails_the_run_and_names_the_node(load):
    async with Fabric(load(REMINDER), clock="manual") as fabric:
        fabric.stub("remind", "sent")
        task = await fabric.client.submit("job")
        await fabric.advance(61 * DAY)
        error = (await task.result(30)).error
    assert (error.code, error.details) == ("wait_timeout", {"wait": "approval", "node": "second"})


async def test_a_call_has_the_files_limit_unless_it_has_its_own(load):
    outer = """
durable: true
timeout_ms: 60000
nodes:
  - {node_id: short, route_key: inner, on_error: skip}
  - {node_id: long, route_key: inner, timeout_ms: 7200000}
"""
    inner = load("nodes: [{node_id: nap, sleep_ms: 3600000}]", "inner")
    async with Fabric(load(outer), inner, clock="manual") as fabric:
        task = await fabric.client.submit("job")
        await fabric.advance(3600)
        result = (await task.result(30)).unwrap()
    assert (result["long"], result["_errors"]["short"]["code"]) == ({"nap": None}, "timeout")


FALLBACK = """
nodes:
  - {node_id: card, route_key: card, on_error: skip}
  - {node_id: wallet, route_key: wallet, condition: {ref: card.output, exists: false}}
  - {node_id: ship, route_key: ship, after: wallet}
"""


@pytest.mark.parametrize(("durable", "cards"), [("true", 1), ("false", 2)])
async def test_only_a_durable_file_remembers_the_failure_that_it_went_on_from(site, load, durable, cards):
    site.capability("card", Fail("DECLINED"), "paid")
    site.capability("wallet")
    site.capability("ship", Fail("NO_VAN"), "shipped")
    await site.start(site.agent, load(f"durable: {durable}{FALLBACK}"))
    assert (await site.run(idempotency_key="k")).error.code == "NO_VAN"
    assert (await site.run(idempotency_key="k")).unwrap()["ship"] == "shipped"
    assert [site.did.count(name) for name in ("card", "wallet", "ship")] == [cards, 1, 2]


async def test_the_failure_that_ends_a_run_is_tried_again_though_other_nodes_have_begun(site, load):
    # The sleeps keep beginning, and each beginning would make a failure stand that the run has not yet ended with.
    steps = "".join(f"  - {{node_id: s{n}, sleep_ms: 0, after: s{n + 1}}}\n" for n in range(150))
    text = f"nodes:\n  - {{node_id: a, route_key: flaky, for_each: {{value: [{{}}, {{}}]}}}}\n{steps}"
    site.capability("flaky", Fail("NOT_YET"), "fine")
    await site.start(site.agent, load(text + "  - {node_id: s150, sleep_ms: 0}\noutput: {a: a.output}"))
    assert (await site.run(idempotency_key="k")).error.code == "NOT_YET"
    assert (await site.run(idempotency_key="k")).unwrap() == {"a": ["fine", "fine"]}


async def test_a_skipped_for_each_makes_the_same_calls_and_finds_the_same_failure(site, load, monkeypatch):
    monkeypatch.setattr(run, "FOR_EACH_WINDOW", 3)
    gates = defaultdict(asyncio.Event)

    @site.agent.capability("each")
    async def each(item: int):
        site.did.append(item)
        if item == 1:
            await gates[1].wait()
        if item in (1, 2):
            gates[1].set()
            raise Fail(f"NO_{item}")

    text = """
nodes:
  - {node_id: all, route_key: each, for_each: {value: [0, 1, 2, 3, 4, 5]}, on_error: skip}
  - {node_id: ask, wait: go, after: all}
"""
    await site.start(site.agent, load(text))
    task = await site.submit()
    await site.suspended(task, "signal go")
    await task.signal("go")
    assert (await task.result(30)).unwrap()["_errors"]["all"]["code"] == "NO_1"
    assert sorted(site.did) == [0, 1, 2, 3]


TRIP = """
nodes:
  - {node_id: flight, route_key: book, allow_fields: trip, undo: unbook}
  - {node_id: car, route_key: book, condition: {ref: payload.car, exists: true}, undo: unbook}
  - node_id: rooms
    route_key: book
    for_each: {value: [a]}
    undo: {route_key: unbook, input_from: {room: item, trip: flight.output.trip}}
  - node_id: ask
    wait: go
    after: rooms
    stop_if: {ref: ask.output, equals: false, code: DECLINED}
    undo: {route_key: unbook, input_from: {note: {value: withdrawn}}}
"""


@pytest.mark.parametrize("end", ["approved", "declined", "cancelled"])
async def test_undos_are_called_last_first_unless_the_run_succeeds(site, load, end):
    record(site, "book", "unbook")
    await site.start(site.agent, load(TRIP))
    task = await site.submit(params={"trip": 7, "secret": 1})
    await site.suspended(task, "signal go")
    await (task.cancel() if end == "cancelled" else task.signal("go", end == "approved"))
    booked = [("book", 7), ("book", "a")]
    if (await task.result(30)).ok:
        assert (end, site.did, (await site.store.record(task.id)).journal.undoing) == (
            "approved",
            booked,
            None,
        )
    else:
        await site.undone(task)
        assert site.did == [*booked, ("unbook", "withdrawn"), ("unbook", "a", 7), ("unbook", 7)]


async def test_a_node_that_fails_is_undone_too(site, load):
    site.capability("book", Fail("FULL"))
    site.capability("unbook")
    await site.start(site.agent, load("nodes: [{node_id: a, route_key: book, undo: unbook}]"))
    task = await site.submit()
    assert (await task.result(30)).error.code == "FULL"
    await site.undone(task)
    assert site.did == ["book", "unbook"]


@pytest.mark.parametrize("more", ["", "for_each: {value: [1]}"])
async def test_a_node_whose_undo_nobody_offers_neither_runs_nor_is_skipped(site, load, more):
    record(site, "book")
    text = f"nodes: [{{node_id: a, route_key: book, undo: unbook, on_error: skip, {more}}}]"
    await site.start(site.agent, load(text))
    error = (await site.run()).error
    assert (error.details["node"], site.did) == ("a", [])
    assert "Its undo was refused" in error.message
    assert "`unbook`" in error.message


async def test_more_undos_than_a_journal_holds_are_refused_before_any_call(load):
    async with Fabric(load("nodes: [{node_id: a, route_key: b, for_each: payload.all, undo: c}]")) as fabric:
        error = (await fabric.client.call("job", {"all": [0] * (plan.MAX_ITEMS_WITH_UNDO + 1)})).error
    assert (error.code, "the limit is 8,000" in error.message) == ("too_large", True)


HANDLER = """
from reach_mq import SyncContext

def refund(amount, ctx: SyncContext):
    return {"paid": amount, "by": ctx.wait("approval", question=amount)}
"""


async def test_a_manifests_function_can_be_durable(site, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "durable_refunds.py").write_text(HANDLER)
    (tmp_path / "agent.yaml").write_text(
        "{name: a, route_key: job, handler: 'durable_refunds:refund', durable: true,"
        " input_schema: {amount: {type: integer, default: 5}}}"
    )
    try:
        await site.start(load_agent(tmp_path / "agent.yaml"))
    finally:
        del sys.modules["durable_refunds"]
    task = await site.submit()
    await site.suspended(task, "signal approval")
    await task.signal("approval", "ann")
    assert (await task.result(30)).unwrap() == {"paid": 5, "by": "ann"}

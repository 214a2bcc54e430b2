"""What parked and durable tasks count on from a store."""

import asyncio
from functools import partial

import pytest

from reach_mq.protocol.messages import ErrorInfo, Reply, Status
from reach_mq.store import parking, relaying, runs, signals, undoing
from reach_mq.store.journal import SIGNAL, WaitEntry, Writing
from reach_mq.store.parking import WOKEN
from reach_mq.store.parts import Envelope
from reach_mq.store.records import End, Parked, Record, Suspend
from tests.contract import test_store
from tests.contract.test_store import by, die, success, task
from tests.support import eventually

connect, store = test_store.connect, test_store.store
PARTS = ("outputs", "waits", "ties")
ROUNDS = 20  # of a race


async def begin(store, task_id="t", key=None, owner="a"):
    record = await store.claim(task(task_id, key), by(owner, durable=True))
    assert type(record) is Record
    return record


def as_run(store, record, rule, *arguments):
    return store.change(rule, runs.Claim(record.task_id, record.token), *arguments)


def write(store, record, entries):
    return as_run(store, record, runs.write, Writing(entries))


def look(store, record, *, time_is_up=False):
    wait = WaitEntry(open=True)
    return as_run(store, record, runs.look_at_wait, task(record.task_id), "ok", wait, time_is_up)


def suspend(store, record, seconds=None):
    envelope = Envelope(request=task(record.task_id, record.idempotency_key), reply_to="caller")
    return store.release(record, Suspend(envelope=envelope, seconds=seconds, news=record.news))


def signal(store, task_id, data=b"1"):
    return store.change(signals.signal, task_id, "ok", data, None)


def take(store, task_id="t"):
    return store.change(relaying.take, task_id, True)


async def race(round_, one, other):
    """Each of the two functions is called first in every other round."""
    if round_ % 2:
        return (await asyncio.gather(other(), one()))[::-1]
    return await asyncio.gather(one(), other())


async def due(store):
    return [task_id for task_id, seconds in await store.marks(1000) if seconds <= 0]


async def gone(store, task_id):
    async def pruned():
        await store.prune()
        return not await store.record(task_id)

    await eventually(pruned)
    await store.prune()


async def test_a_journal_keeps_its_parts_tasks_and_namespaces_apart(store, connect, namespace):
    record, other = await begin(store), await begin(store, "u")
    name = "step:naïve '%_ 名"
    await write(store, record, {(part, name): part.encode() + b"\x00\xff" for part in PARTS})
    await write(store, other, {("outputs", name): b"other"})
    await write(store, record, {("waits", name): None, ("ties", name): b"again"})
    found = [await store.journal("t", part) for part in PARTS]
    assert found == [{name: b"outputs\x00\xff"}, {}, {name: b"again"}]
    assert await store.journal("nobody", "outputs") == {}
    assert await (await connect(f"{namespace}x")).journal("t", "outputs") == {}


async def test_a_rule_reads_its_own_writes_and_one_that_raises_leaves_nothing(store):
    await begin(store)

    def rule(ledger, fails):
        ledger.put_entry("t", "outputs", "a", b"1")
        ledger.put_entry("t", "outputs", "b", b"2")
        ledger.put_entry("t", "outputs", "b", None)
        if fails:
            ledger.list_parked("t", "pay", None, "due")
            ledger.mark("t", ledger.now)
            raise ValueError
        return [ledger.entry("t", "outputs", name) for name in "ab"]

    with pytest.raises(ValueError):
        await store.change(rule, True)
    assert (await store.journal("t", "outputs"), await store.parked("pay"), await store.marks(1)) == (
        {},
        0,
        [],
    )
    assert await store.change(rule, False) == [b"1", None]


async def test_a_run_that_was_taken_over_cannot_write_to_the_journal(store):
    old = await begin(store)
    await die(store, "a")
    new = await begin(store, owner="b")
    assert await write(store, old, {("outputs", "step:x"): b"old"}) is None
    assert await write(store, new, {("outputs", "step:y"): b"new"})
    assert await store.journal("t", "outputs") == {"step:y": b"new"}


async def test_a_suspended_task_has_an_envelope_and_no_mark_until_it_is_signalled(store):
    alerts = []
    store.on_alert = alerts.append
    await look(store, record := await begin(store))
    for _ in range(2):  # the first answer may be lost
        assert (await suspend(store, record)).status is Status.WAITING
    envelope = Envelope.model_validate_json(await store.envelope("t"))
    assert (envelope.request.task_id, envelope.reply_to) == ("t", "caller")
    assert (await store.parked("pay"), await store.parked("other"), await store.marks(9)) == (1, 0, [])
    assert type(await store.claim(task("t"), by(durable=True))) is Parked
    assert (await take(store), alerts) == (None, [])

    await signal(store, "t")
    assert await due(store) == [alert.task_id for alert in alerts] == ["t"]
    await store.change(relaying.rest, await take(store), None, None)
    assert (await store.envelope("t"), await store.parked("pay"), await store.marks(9)) == (
        None,
        0,
        [],
    )
    assert await look(store, await begin(store)) == b"1"


async def test_marks_come_earliest_first_and_a_task_has_only_one(store):
    for task_id, seconds in {"late": 3000, "soon": 1000, "middle": 2000}.items():
        await suspend(store, await begin(store, task_id), seconds)
    marks = [(task_id, round(seconds, -3)) for task_id, seconds in await store.marks(2)]
    assert marks == [("soon", 1000), ("middle", 2000)]
    await store.cancel("late")
    assert [task_id for task_id, _ in await store.marks(9)] == ["late", "soon", "middle"]
    assert await due(store) == ["late"]


async def test_a_task_whose_relay_has_died_falls_due_again(store, monkeypatch):
    monkeypatch.setattr(parking, "RELAY_TIMEOUT", 0.05)
    await suspend(store, await begin(store), 0)
    await eventually(lambda: take(store))
    await eventually(lambda: due(store))
    assert (await take(store)).parking.until == WOKEN
    assert await store.envelope("t")


async def test_a_slow_relay_does_not_unpark_a_task_that_has_been_suspended_again(store):
    await suspend(store, await begin(store), 0)
    taken = await eventually(lambda: take(store))
    await suspend(store, await begin(store), 1000)
    await store.change(relaying.rest, taken, None, None)
    assert (await store.parked("pay"), len(await store.marks(9))) == (1, 1)


async def test_of_two_relays_one_takes_a_task(connect):
    stores, ids = [await connect(), await connect()], [f"t{n}" for n in range(ROUNDS)]
    for task_id in ids:
        await suspend(stores[0], await begin(stores[0], task_id))
        await stores[0].cancel(task_id)
    taken = await asyncio.gather(*(take(each, task_id) for task_id in ids for each in stores))
    assert sorted(each.task_id for each in taken if each) == sorted(ids)


async def test_a_signal_that_meets_the_suspension_wakes_the_task(connect):
    worker, sender = await connect(), await connect()
    for n in range(ROUNDS):
        await look(worker, record := await begin(worker, f"t{n}"))
        await race(n, partial(suspend, worker, record), partial(signal, sender, record.task_id))
        assert record.task_id in await due(worker)


async def test_of_a_signal_and_the_timeout_one_wins_and_both_sides_know_which(connect):
    worker, sender = await connect(), await connect()
    for n in range(ROUNDS):
        await look(worker, record := await begin(worker, f"t{n}"))
        times_out = partial(look, worker, record, time_is_up=True)
        found, sent = await race(n, times_out, partial(signal, sender, record.task_id))
        kept = (await worker.journal(record.task_id, "outputs")).get(SIGNAL + "ok")
        if sent.refusal:
            assert (sent.refusal.code, found.timed_out, kept) == ("wait_timeout", True, None)
        else:
            assert found == kept == b"1"


async def test_of_two_signals_one_stands(connect):
    stores = [await connect(), await connect()]
    for n in range(ROUNDS):
        await begin(stores[0], f"t{n}")
        sent = await race(n, *(partial(signal, stores[side], f"t{n}", b"%d" % side) for side in (0, 1)))
        (winner,) = [b"%d" % side for side in (0, 1) if not sent[side].refusal]
        assert await stores[0].journal(f"t{n}", "outputs") == {SIGNAL + "ok": winner}


async def test_of_two_relays_one_calls_an_undo(connect):
    stores = [await connect(), await connect()]
    record, undo = await begin(stores[0]), Envelope(request=task("", capability="refund"))
    for name in "ab":
        await as_run(stores[0], record, runs.add_undo, name, undo.model_dump_json().encode())
    await stores[0].cancel("t")
    await asyncio.gather(*(each.change(undoing.call_next, "t") for each in stores * 5))
    assert await stores[0].parked("refund") == 1
    assert await stores[0].envelope(undoing.undo_id("t", 2))


async def test_a_journal_goes_with_its_record_and_a_parked_task_stays(connect):
    store = await connect(ttl=0.05)
    entries = {(part, "name"): b"1" for part in PARTS}
    parked, ended = await begin(store, "parked"), await begin(store)
    for record in (parked, ended):
        await write(store, record, entries)
    await suspend(store, parked)
    await store.release(ended, success())
    await gone(store, "t")
    assert [await store.journal("t", part) for part in PARTS] == [{}] * 3
    assert [await store.journal("parked", part) for part in PARTS] == [{"name": b"1"}] * 3
    assert await store.envelope("parked")


async def test_an_id_that_is_used_again_does_not_get_a_journal_that_was_yet_to_be_pruned(connect):
    store = await connect(ttl=0.05)
    await write(store, record := await begin(store), {("outputs", "step:x"): b"1"})
    await store.release(record, success())

    async def expired():
        return not await store.record("t")

    await eventually(expired)
    await begin(store)
    assert await store.journal("t", "outputs") == {}


async def test_a_journal_lasts_as_long_as_the_last_task_that_has_gone_on_from_it(connect):
    store, lasting = await connect(ttl=0.05), await connect()
    await write(store, first := await begin(store, "first", "k"), {("outputs", "step:x"): b"1"})
    await lasting.release(first, End(Reply(status=Status.FAILED, error=ErrorInfo(code="NO"))))
    second = await begin(store, "second", "k")
    await store.release(await begin(store, "witness"), success())
    await gone(store, "witness")
    assert (second.origin, await store.journal("first", "outputs")) == ("first", {"step:x": b"1"})
    await store.release(second, success())
    await gone(store, "first")
    assert await store.journal("first", "outputs") == {}

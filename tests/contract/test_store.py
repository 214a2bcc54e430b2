"""What workers and clients count on from a store."""

import asyncio
import time
from collections import Counter
from datetime import timedelta

import pytest

from reach_mq.protocol.errors import ConfigError, Unavailable
from reach_mq.protocol.messages import ErrorInfo, Reply, Request, Status, Update, new_task_id, utc_now
from reach_mq.store import store_for
from reach_mq.store.records import Again, ClaimRequest, End, Query, Record, Suspect
from tests.support import eventually


@pytest.fixture(params=["sqlite", "memory", "redis", "postgres"])
async def connect(request, namespace, tmp_path, url_of_store):
    urls = {"sqlite": f"sqlite:///{tmp_path}/a folder/store.db", "memory": f"memory://{namespace}"}
    url = urls.get(request.param) or url_of_store(request.param)
    opened = []

    async def connect(namespace=namespace, ttl=600):
        opened.append(store := store_for(url, namespace, ttl))
        await store.open()
        for owner in "ab":
            store.renew(owner, 600)
        return store

    yield connect
    for store in opened:
        await store.close()


@pytest.fixture
async def store(connect):
    return await connect()


def task(task_id, key=None, capability="pay", **fields):
    return Request(task_id=task_id, capability=capability, idempotency_key=key, **fields)


def by(owner="a", **fields):
    """A request for a claim, as a worker with this lease makes it."""
    return ClaimRequest(owner, new_task_id(), "agent@1", f"instance-{owner}", **fields)


def success(result="done"):
    return End(Reply(status=Status.SUCCEEDED, result=result))


async def die(store, owner):
    store.renew(owner, 0)
    now = await store.now()

    async def later():
        return await store.now() > now + 0.005

    await eventually(later)


async def test_of_many_claims_from_two_connections_one_wins(connect):
    stores = [await connect(), await connect()]
    answers = await asyncio.gather(*(stores[n % 2].claim(task(f"t{n % 10}", "k"), by()) for n in range(40)))
    assert Counter(map(type, answers)) == {Record: 1, Again: 39}


async def test_a_write_whose_answer_was_lost_can_be_repeated(store):
    mine = by()
    await store.claim(task("t"), mine)
    claimed = await store.claim(task("t"), mine)
    assert type(claimed) is Record
    for _ in range(2):
        record = await store.release(claimed, Again(0, ErrorInfo(code="x")))
    assert (record.status, record.attempt, record.retries) == (Status.RETRYING, 2, 1)


async def test_the_first_ending_stands(store):
    claimed = await store.claim(task("t"), by())
    await store.cancel("t")
    assert type(await store.claim(task("u", "t"), by("b"))) is Again  # the handler has not stopped yet
    assert (await store.release(claimed, success())).status is Status.CANCELLED
    assert (await store.claim(task("t"), by())).reply.error.code == "cancelled"


async def test_a_takeover_counts_a_crash_and_fences_the_old_run_out(store):
    old = await store.claim(task("t"), by("a"))
    await die(store, "a")
    new = await store.claim(task("t"), by("b"))
    assert (new.crashes, new.attempt, new.retries, new.owner) == (1, 2, 0, "b")
    assert await store.release(old, success("stale")) is None
    assert (await store.release(new, success("fresh"))).reply.result == "fresh"


async def test_the_second_crash_isolates_a_task_and_the_third_ends_it(store):
    answers = []
    for isolated in (False, False, False, True, True):
        answers.append(await store.claim(task("t"), by("a", isolated=isolated)))
        if type(answers[-1]) is Record:
            await die(store, "a")
    assert list(map(type, answers)) == [Record, Record, Suspect, Record, End]
    assert (answers[-1].reply.error.code, answers[-1].dead) == ("crashed", True)


async def test_a_hand_back_costs_nothing_even_if_the_handler_lingers_until_its_worker_is_gone(store):
    claimed = await store.claim(task("t"), by("a"))
    await store.release(claimed, Again(), lingering=True)
    assert type(await store.claim(task("t"), by("b"))) is Again
    await die(store, "a")
    record = await store.claim(task("t"), by("b"))
    assert (record.owner, record.attempt, record.crashes) == ("b", 1, 0)


@pytest.mark.parametrize("settled_by", ["late success", "force"])
async def test_an_unrepeatable_crash_bars_the_key_until_it_is_settled(store, settled_by):
    claimed = await store.claim(task("t", "k"), by("a", repeatable=False))
    await die(store, "a")
    for task_id in ("u", "t"):
        assert (await store.claim(task(task_id, "k"), by("b"))).reply.error.code == "outcome_unknown"
    if settled_by == "force":
        assert await store.in_doubt("pay", "k", forgive=True)
        assert type(await store.claim(task("v", "k"), by("b"))) is Record
    else:
        assert (await store.release(claimed, success())).status is Status.FAILED
        assert (await store.claim(task("v", "k"), by("b"))).reply.result == "done"


async def test_a_key_belongs_to_one_capability_and_defaults_to_the_task_id(store):
    await store.release(await store.claim(task("t"), by()), success())
    reply = (await store.claim(task("u", "t", trace_id="own"), by())).reply
    assert (reply.task_id, reply.trace_id, reply.replayed, reply.result) == ("u", "own", True, "done")
    assert type(await store.claim(task("v", "t", capability="ship"), by())) is Record


async def test_params_conflict_whatever_their_order_but_not_under_a_step(store):
    await store.release(await store.claim(task("t", "k", params={"a": 1, "b": 2}), by()), success())
    later = [task("u", "k", params={"b": 2, "a": 1}), task("v", "k"), task("w", "k", step="s")]
    statuses = [(await store.claim(request, by())).reply.status for request in later]
    assert statuses == [Status.SUCCEEDED, Status.REJECTED, Status.SUCCEEDED]


async def test_an_early_copy_waits_and_an_overdue_one_ends(store):
    early = await store.claim(task("t", not_before=utc_now() + timedelta(seconds=100)), by())
    assert (type(early), 60 < early.delay <= 100) == (Again, True)
    await store.enqueue(task("u", deadline=utc_now() - timedelta(seconds=1)))
    assert (await store.review("u")).status is Status.TIMEOUT


async def test_an_attached_child_of_a_cancelled_parent_does_not_start(store):
    await store.cancel("parent", task("parent"))
    assert (await store.claim(task("c", parent_id="parent", attached=True), by())).reply.status == "cancelled"
    assert type(await store.claim(task("d", parent_id="parent"), by())) is Record


async def test_find_filters_and_lists_the_newest_first(store):
    for request in (task("a", "k"), task("b", capability="ship"), task("c", "k'; --")):
        await store.enqueue(request)
    await store.cancel("a")

    async def ids(**query):
        return [record.task_id for record in await store.find(Query(**query))]

    assert await ids() == ["c", "b", "a"]
    assert await ids(status=Status.QUEUED, limit=1) == ["c"]
    assert await ids(capability="ship") == await ids(key="b") == ["b"]
    assert (await ids(key="k"), await ids(key="k'; --"), await ids(key="a")) == (["a"], ["c"], [])
    assert await ids(created_before=time.time() - 60) == []


async def test_updates_keep_their_order_and_ignore_repeats(store):
    updates = [Update(seq=n, attempt=1, kind="chunk", data={"n": n, "none": None}) for n in range(1, 13)]
    await store.add_updates("t", updates[:11], None)
    await store.add_updates("t", updates[9:], None)
    assert (await store.updates("t"), await store.updates("t", after=8, limit=2)) == (updates, updates[8:10])
    assert (await store.last_seq("t"), await store.last_seq("other")) == (12, 0)


async def test_an_ended_task_expires_with_its_key_and_updates_and_a_queued_one_does_not(connect):
    store = await connect(ttl=0.3)
    await store.enqueue(task("queued"))
    claimed = await store.claim(task("t", "k", updates=True), by())
    await store.add_updates("t", [Update(seq=1, attempt=1, kind="chunk")], claimed.token)
    assert await store.updates("t")
    await store.release(claimed, success())

    async def gone():
        await store.prune()
        return not await store.records(["t"]) and not await store.updates("t")

    await eventually(gone)
    assert [record.task_id for record in await store.find(Query())] == ["queued"]
    assert type(await store.claim(task("u", "k"), by())) is Record


async def test_an_id_that_is_used_again_has_none_of_the_updates_that_were_yet_to_be_pruned(connect):
    store = await connect(ttl=0.05)
    claimed = await store.claim(task("t", updates=True), by())
    assert await store.add_updates("t", [Update(seq=1, attempt=1, kind="chunk")], claimed.token)
    await store.release(claimed, success())

    async def has_expired():
        return await store.record("t") is None

    await eventually(has_expired)
    await store.claim(task("t", updates=True), by())
    assert (await store.updates("t"), await store.last_seq("t")) == ([], 0)


async def expired(store, *task_ids):
    async def gone():
        await store.prune()
        return not await store.records(task_ids)

    await eventually(gone)


async def test_an_unknown_outcome_stays_listed_for_as_long_as_it_bars_its_key(connect):
    store = await connect(ttl=0.2)
    await store.put("names", "pay", "pay")
    await store.claim(task("t", "k"), by("a", repeatable=False))
    await die(store, "a")
    for task_id in ("t", "u"):
        await store.claim(task(task_id, "k"), by("b"))

    await expired(store, "u")
    await store.prune()
    for query in (Query(), Query(status=Status.FAILED), Query(key="k")):
        assert [record.task_id for record in await store.find(query)] == ["t"]

    await store.in_doubt("pay", "k", forgive=True)
    await expired(store, "t")


async def test_nothing_is_left_of_tasks_that_have_expired(connect, request, namespace):
    store = await connect(ttl=0.2)
    while type(await store.claim(task("crashed", "k"), by("a", isolated=True))) is Record:
        await die(store, "a")
    parent = await store.claim(task("parent"), by("b"))
    child = await store.claim(task("child", "c", parent_id="parent"), by("b"))
    for claimed in (child, parent):
        await store.release(claimed, success())
    await store.cancel("cancelled", task("cancelled"))
    await store.message_settled("cancelled")

    await expired(store, "crashed", "parent", "child", "cancelled")

    async def tidy():
        await store.prune()
        if store.url.startswith("redis"):
            keys = request.getfixturevalue("redis_server").command("KEYS", f"{namespace}:*")
            return {key.split(":")[1] for key in keys} == {"meta", "lease"}
        if store.url.startswith("postgres"):
            sql, schema = request.getfixturevalue("postgres").sql, store.schema
            others = sql(f"SELECT FROM {schema}.tasks UNION ALL SELECT FROM {schema}.lines")
            return sql(f"SELECT DISTINCT scope FROM {schema}.cells") == [(b"entries:meta",)] and not others
        tables = ("tasks", "claims", "reminders")
        return not await store._use(
            lambda t: [name for name in tables if t.value(f'SELECT 1 FROM "$.{name}"')]
        )

    await eventually(tidy)


async def test_a_retrying_parent_keeps_a_child_that_knew_nothing_of_it(connect):
    store = await connect(ttl=1)
    await store.claim(task("parent", capability="order"), by())
    await store.release(await store.claim(task("child", "k"), by()), success())
    await store.keep_for_parent([("pay", "k")], ("order", "parent"))
    await store.release(await store.claim(task("clock"), by()), success())
    await expired(store, "clock")
    assert (await store.claim(task("again", "k"), by())).reply.replayed


@pytest.mark.parametrize("text", ["a\0b", "订单 '); --%s {schema}", "长" * 499], ids=["NUL", "SQL", "long"])
async def test_any_text_is_stored_as_it_is(store, text):
    claimed = await store.claim(task("t", text, meta={"tenant": text}), by())
    await store.add_updates("t", [Update(seq=1, attempt=1, kind="chunk", data=text)], claimed.token)
    await store.release(claimed, success({text: text}))
    await store.put("weights", text, text)

    assert (await store.claim(task("u", text, meta={"tenant": text}), by())).reply.result == {text: text}
    assert type(await store.claim(task("v", text + "x"), by())) is Record
    assert [update.data for update in await store.updates("t")] == [text]
    assert await store.entries("weights") == {text: text}
    for query in (Query(key=text), Query(meta={"tenant": text})):
        assert "t" in [record.task_id for record in await store.find(query)]


async def test_one_change_fails_alone(store):
    def broken(_ledger):
        raise KeyError

    claims = [store.claim(task(f"t{n}"), by()) for n in range(9)]

    async def change():
        await store.change(broken)

    results = await asyncio.gather(*claims[:4], change(), *claims[4:], return_exceptions=True)
    assert isinstance(results.pop(4), KeyError)
    assert list(map(type, results)) == [Record] * 9


async def test_updates_are_fenced(store):
    def chunk(seq, text):
        return [Update(seq=seq, attempt=1, kind="chunk", data=text)]

    old = await store.claim(task("t", updates=True), by("a"))
    assert await store.add_updates("t", chunk(1, "old"), old.token)
    await die(store, "a")
    new = await store.claim(task("t", updates=True), by("b"))
    assert not await store.add_updates("t", chunk(2, "stale"), old.token)
    assert await store.add_updates("t", chunk(2, "new"), new.token)
    assert [update.data for update in await store.updates("t")] == ["old", "new"]


async def test_turns_are_shared_between_connections(connect):
    one, other = await connect(), await connect()
    assert (await one.take_turns("rate", 100, wanted=5))[0] == 1
    taken, wait = await other.take_turns("rate", 100)
    assert (taken, 60 < wait <= 100) == (0, True)


async def test_entries_are_shared_within_a_namespace_only(connect, namespace):
    one, same, other = await connect(), await connect(), await connect(f"{namespace}-2")
    await one.put("weights", "a@1", 0)
    assert await same.put_new("weights", "a@1", 5) == 0
    assert (await other.entries("weights"), one.id == same.id != other.id) == ({}, True)
    await same.put("weights", "a@1", None)
    assert await one.entries("weights") == {}


async def test_a_newer_schema_is_refused(connect):
    await (await connect()).put("meta", "schema", 3)
    with pytest.raises(ConfigError, match="schema version 3"):
        await connect()


async def test_an_upgrade_is_seen_by_stores_that_are_open(connect):
    new = await connect()
    assert await new.upgraded()
    await new.put("meta", "schema", 1)
    one, other = await connect(), await connect()
    assert not await other.upgraded()
    await one.upgrade()
    await one.upgrade()
    assert (await other.upgraded(), (await other.entries("meta"))["schema"]) == (True, 2)


async def test_tasks_are_found_by_their_meta_and_not_by_the_same_text_in_a_result(store):
    await store.enqueue(task("acme", meta={"tenant": "acme", "plan": 'g"old 货', "_key": "s3cret"}))
    await store.enqueue(task("other", meta={"tenant": "acme-2"}))
    await store.release(await store.claim(task("result"), by()), success({"tenant": "acme"}))

    async def found(**meta):
        return [record.task_id for record in await store.find(Query(meta=meta, limit=1))]

    assert await found(tenant="acme") == await found(tenant="acme", plan='g"old 货') == ["acme"]
    assert await found(tenant="acme", plan="free") == []
    assert b"s3cret" not in (await store.record("acme")).encode()


async def test_another_tenants_message_with_a_tasks_id_neither_runs_it_nor_gets_its_result(store):
    def of(tenant):
        return task("t", meta=tenant and {"tenant": tenant}, requires=tenant and ["meta"])

    await store.enqueue(of("acme"))
    assert (await store.claim(of("other"), by())).reply.error.code == "idempotency_conflict"
    await store.release(await store.claim(of("acme"), by()), success("acme's"))
    replies = [(await store.claim(of(tenant), by())).reply for tenant in ("other", None, "acme")]
    assert [reply.result for reply in replies] == [None, None, "acme's"]


async def test_a_list_leaves_the_results_out(store):
    await store.release(await store.claim(task("t", "k"), by()), success("large"))
    listed = [*await store.find(Query()), *await store.find(Query(key="k"))]
    assert [record.reply.result for record in listed] == [None, None]
    assert (await store.records(["t"]))["t"].reply.result == "large"


@pytest.mark.parametrize(("sent", "age"), [(-60, 60), (3600, 0)])
async def test_a_tasks_age_counts_from_its_sending_unless_that_clock_is_ahead(store, sent, age):
    record = await store.enqueue(task("t", created_at=utc_now() + timedelta(seconds=sent)))
    assert record.updated_at - record.created_at == pytest.approx(age, abs=20)


@pytest.mark.parametrize("has_begun", [False, True])
async def test_closing_leaves_nobody_waiting_for_a_change(store, monkeypatch, has_begun):
    async def never(*_, **__):
        committing.set()
        await asyncio.Event().wait()

    committing = asyncio.Event()
    monkeypatch.setattr(store, "_commit", never)
    changes = [store.change(lambda ledger: None)]
    if has_begun:
        await committing.wait()
        changes.append(store.change(lambda ledger: None))
    await store.close()
    assert all(isinstance(change.exception(), Unavailable) for change in changes)


async def test_a_key_that_is_another_tasks_id_does_not_share_its_doubt(store):
    claimed = await store.claim(task("t"), by(repeatable=False))
    await store.cancel("t")
    store.renew("a", 0)
    await store.review(claimed.task_id)
    assert not await store.in_doubt("another", "t", forgive=True)
    assert await store.in_doubt("pay", "t")

"""The index, its figures and its alerts, fed with events directly."""

import asyncio
import itertools
import json
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from reach_mq.history import alerts, figures, index, metrics, search, story, traces, versions
from reach_mq.history.search import Search
from reach_mq.protocol.errors import Unavailable
from reach_mq.server.console import graphs

WEEK = figures.WINDOWS["7d"]


@pytest.fixture
def file(tmp_path):
    return index.Index(tmp_path / "history.db")


def event(kind, task="t", ago=0.0, **fields):
    return {
        "kind": kind,
        "at": time.time() - ago,
        "task_id": task,
        "trace_id": "tr",
        "capability": "a",
    } | fields


def ended(task, ago=0.0, **fields):
    return event("finished", task, ago, **{"status": "succeeded", "attempt": 1, "runtime_ms": 10} | fields)


async def add(file, *events, raw=()):
    decoded = list(index.decode([*raw, json.dumps({"events": events}).encode()]))
    assert await file.write(index.add, decoded, await file.read(index.position))


async def found(file, *arguments, **options):
    return [each.task_id for each in await file.read(search.find, Search(*arguments, **options))]


async def test_order_and_copies_of_events_do_not_matter(tmp_path):
    life = [
        event("created", ago=10, capability="alias"),
        event("started", ago=8, attempt=1, agent="x@1"),
        event("started", ago=6, attempt=2, agent="y@1"),
        ended("t", 5, attempt=2, agent="y@1", runtime_ms=1000),
    ]
    for number, order in enumerate(itertools.permutations(life)):
        file = index.Index(tmp_path / f"{number}.db")
        for each in order:
            await add(file, each, each)
        await add(file, *order, ended("t", status="cancelled"))
        (task,) = (await file.read(traces.load, "t", 10)).tasks
        assert (task.status, task.capability, task.attempts, task.agent) == ("succeeded", "a", 2, "y@1")
        assert (round(task.queue_ms, -2), task.runtime_ms) == (2000, 1000)
        assert (await file.read(figures.totals, WEEK, time.time())).tasks == 1


async def test_what_is_no_event_is_skipped(file):
    odd = [
        {"kind": "new"},
        7,
        ended("far", at=1e300),
        ended("huge", attempt=10**30),
        ended("x", runtime_ms="nan"),
    ]
    await add(file, *odd, ended("good"), raw=[b"\xff", b"[]", b'{"events": 1}', b"{}", b"null"])
    assert await found(file) == ["good"]


async def test_writers_that_share_a_file_count_each_task_once(file):
    events = [ended(f"t{n}", parent_id="p", caller="b") for n in range(200)]
    await asyncio.gather(*(add(index.Index(file.path), *events) for _ in range(6)))
    assert (await file.read(figures.totals, WEEK, time.time())).tasks == 200
    assert await file.read(figures.calls) == [("", "b", "a", "", 200)]


async def test_a_long_story_is_bounded_and_keeps_its_ends(file):
    retries = [event("retrying", ago=900 - n, attempt=n) for n in range(500)]
    await add(
        file,
        event("created", ago=999),
        *retries,
        *(event("progress", ago=n) for n in range(1, 99)),
        ended("t"),
    )
    kinds = [moment.kind for moment in (await file.read(index.stories, ["t"]))["t"].moments]
    assert (len(kinds), kinds[0], kinds[-1]) == (story.MAX_MOMENTS, "created", "finished")


async def test_search(file):
    await add(
        file,
        ended("1", 3, idempotency_key="order-1234"),
        ended("2", 2, idempotency_key="order-12345", status="failed", capability="b", trace_id="other"),
        ended("3", 1, idempotency_key="1234".ljust(32, "f"), parent_id="1"),
    )
    assert await found(file, "ORDER-1234") == ["2", "1"]
    assert await found(file, "1234") == ["2", "1"]
    assert await found(file, "tr") == ["3", "1"]
    assert await found(file, "other") == await found(file, capability="b") == ["2"]
    assert await found(file, "1234", traces.Status.FAILED) == ["2"]
    await add(file, ended("billing~t1", trace_id="another"))
    assert await found(file, "t1") == ["billing~t1"]
    assert await found(file, "%") == await found(file, "' OR 1 --") == []


async def test_pages_skip_no_task_of_the_same_moment(file):
    at = time.time()
    await add(file, *(ended(str(n), at=at, status="failed" if n % 2 else "succeeded") for n in range(6)))
    assert await found(file, limit=4) == ["5", "4", "3", "2"]
    assert await found(file, before=(at, "2")) == ["1", "0"]


async def test_old_and_surplus_tasks_are_pruned(file, monkeypatch):
    await add(file, ended("old", 5000), *(ended(str(n), 10 - n) for n in range(5)))
    monkeypatch.setattr(index, "KEEP", 1000)
    await file.write(index.prune)
    assert await found(file) == ["4", "3", "2", "1", "0"]
    monkeypatch.setattr(index, "MAX_TASKS", 2)
    await file.write(index.prune)
    assert await found(file) == ["4", "3"]
    await file.write(figures.prune, time.time() + 8 * 86400)
    assert (await file.read(figures.totals, WEEK, time.time())).tasks == 0


async def test_a_damaged_file_starts_again_and_a_bad_folder_is_named(file, tmp_path):
    file.path.write_bytes(b"not a database" * 100)
    await add(file, ended("t"))
    assert await found(file) == ["t"]
    with pytest.raises(Unavailable, match="REACH_HOME"):
        await found(index.Index(file.path / "below-a-file.db"))


async def test_a_cut_trace_keeps_its_failures_and_their_ancestors(file):
    fine = [ended(f"c{n}", 50 - n, parent_id="root") for n in range(20)]
    await add(file, ended("root", 60), *fine, ended("bad", parent_id="c19", status="failed"))
    trace = await file.read(traces.load, "tr", 2)
    assert trace.total == 22
    assert [(task.task_id, task.depth) for task in trace.tasks] == [("root", 0), ("c19", 1), ("bad", 2)]


async def test_a_cycle_of_parents_is_still_listed(file):
    await add(file, ended("x", 2, parent_id="y"), ended("y", 1, parent_id="x"))
    assert [task.task_id for task in (await file.read(traces.load, "x", 10)).tasks] == ["x", "y"]


async def test_quantiles_are_within_a_bin(file):
    await add(file, *(ended(str(ms), runtime_ms=ms) for ms in range(1, 1001)))
    sample = await file.read(figures.totals, WEEK, time.time())
    assert (sample.quantile(0.5), sample.quantile(0.95)) == pytest.approx((500, 950), rel=0.1)


@pytest.mark.parametrize(
    ("usual", "runs", "recent", "fires"),
    [(100, 40, 900, True), (100, 40, 200, False), (1, 40, 9, False), (100, 5, 900, False)],
)
async def test_slow_is_measured_against_its_own_history(file, usual, runs, recent, fires):
    await add(file, *(ended(f"u{n}", 3600, runtime_ms=usual) for n in range(runs)))
    await add(file, *(ended(f"r{n}", runtime_ms=recent) for n in range(10)))
    alert = alerts.slow("a", *(await file.read(alerts.paces, ["a"], time.time()))["a"])
    assert (alert and alert.detail) == ("Runs take 900 ms, and usually 100 ms." if fires else None)


async def test_a_version_s_setbacks_count_once_however_often_their_events_come(file):
    life = [
        event("passed_on", ago=4, agent="x@3", code="invalid_params"),
        event("retrying", ago=3, attempt=1, agent="x@2", code="handler_error"),
        event("retrying", ago=2, attempt=2, agent="x@2", code="handed_back"),
        ended("t", agent="x@1"),
        ended("copy", agent="x@1", replayed=True),
    ]
    await add(file, *life, *life)
    await add(file, *life)
    figures = await file.read(versions.read, WEEK, time.time())
    counts = {each.pool: (each.tasks, each.succeeded, each.rejected, each.retried) for each in figures}
    assert counts == {"x@1": (1, 1, 0, 0), "x@2": (0, 0, 0, 1), "x@3": (1, 0, 1, 0)}


def test_labels_are_bounded_and_a_task_counts_once():
    counted = metrics.TaskMetrics("reach")
    for n in range(1000):
        for _ in range(2):
            counted.observe(ended(str(n), capability=f"c{n}"))
        counted.observe(ended(f"typo{n}", capability=f"x{n}", status="rejected", code="capability_not_found"))
    (tasks,) = (f for f in text_string_to_metric_families(counted.page()) if f.name == "reach_tasks")
    assert len(tasks.samples) == metrics.MAX_CAPABILITIES + 2
    assert sum(sample.value for sample in tasks.samples) == 2000


def test_a_workflows_nodes_take_the_state_of_their_calls():
    waits = {"a": [], "unneeded": ["a"], "each": ["unneeded"], "keyed": ["a"], "last": ["each"]}
    graph = {"nodes": [{"node_id": n, "route_key": f"do.{n}", "waits_for": w} for n, w in waits.items()]}
    calls = [
        ("a", "do.a", "succeeded"),
        ("each[0]", "do.each", "succeeded"),
        ("each[1]", "do.each", "failed"),
    ]
    steps = [traces.Step("id", n, c, traces.Status(s)) for n, c, s in [*calls, (None, "do.keyed", "running")]]
    boxes = graphs.workflow(graph, traces.Status.RUNNING, steps).boxes
    assert [box.state for box in boxes] == ["succeeded", "skipped", "failed", "running", "not yet"]
    assert boxes[2].text == "1/2 do.each"
    assert graphs.workflow({"nodes": [{"node_id": "a", "route_key": "a", "waits_for": ["a"]}]}) is None


async def test_a_resumption_is_no_further_attempt_and_a_step_s_failure_is_not_the_task_s(file):
    life = [
        event("started", ago=9, attempt=1),
        event("step_finished", ago=8, attempt=1, name="card", status="failed", code="NO", runtime_ms=5),
        event("suspended", ago=7, attempt=1, name="signal go"),
    ]
    await add(file, *reversed(life), *life)
    assert await found(file, status=story.Status.WAITING) == ["t"]
    await add(file, event("signalled", ago=6, name="go"), event("started", ago=5, attempt=1))
    [task] = (await file.read(traces.load, "t", 10)).tasks
    assert (task.status, task.attempts, task.error) == ("running", 1, None)
    assert [each.label for each in task.timeline] == [
        "step card",
        "suspended for signal go",
        "signal go",
        "resumed",
    ]
    assert [(each.at - each.began).microseconds for each in task.timeline] == [5000, 0, 0, 0]


def test_a_workflow_s_waits_and_sleeps_are_drawn():
    nodes = [
        {"node_id": "first", "route_key": "", "waits_for": [], "wait": "yes"},
        {"node_id": "second", "route_key": "", "waits_for": ["first"], "wait": "sure"},
        {"node_id": "nap", "route_key": "", "waits_for": [], "sleep_ms": 60_000},
        {"node_id": "child", "route_key": "a", "waits_for": []},
        {"node_id": "last", "route_key": "", "waits_for": ["second"], "wait": "later"},
    ]
    happened = [("signalled", "yes"), ("wait_opened", "sure"), ("suspended", "signal sure, sleep nap")]
    timeline = [traces.Milestone(kind=kind, name=name, at=0) for kind, name in happened]
    waiting = story.Status.WAITING
    boxes = graphs.workflow(
        {"nodes": nodes}, waiting, [traces.Step("c", "child", "a", waiting)], timeline
    ).boxes
    assert [(box.text, box.state) for box in boxes] == [
        ("signal yes", "answered"),
        ("signal sure", "waiting"),
        ("sleep 1.0 min", "waiting"),
        ("a", "waiting"),
        ("signal later", "not yet"),
    ]

"""Redis goes away or forgets, or a worker stops long enough to lose its lease."""

import signal
import time

import pytest

from reach_mq import Agent, Client, ReachError, Status, Worker
from reach_mq.protocol.messages import Request
from tests.faults.scene import Scene
from tests.support import Proxy, Redis, eventually, eventually_sync


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path / "redis", ["--appendfsync", "always"]) as redis:
        yield redis


@pytest.fixture
def scene(broker, redis, tmp_path):
    with Scene(broker, tmp_path, store=redis.url) as scene:
        yield scene


def leases(redis):
    return redis.command("KEYS", "*:lease:*")


def test_tasks_that_end_while_redis_is_down_are_recorded_when_it_is_back(scene, redis, health):
    worker = scene.worker(*health.args, offer="work charge")
    running = [scene.send(name, {"gate": "gate"}) for name in ("work", "charge")]
    for task in running:
        scene.started(task)

    redis.kill()
    health.becomes("/readyz", 503)
    waiting = scene.send("work")
    with pytest.raises(ReachError) as refusal:
        scene.client.submit("work")
    scene.open_gate()
    eventually_sync(lambda: len(scene.journal.read("end")) == 2)

    assert refusal.value.code == "unavailable"
    assert health.status("/livez") == 200
    assert not scene.messages("replies") and not scene.runs(waiting)
    redis.start()
    worker.wait_for("store restored")
    scene.ran_once_and_replied_once(*running, waiting)


def test_an_outage_longer_than_the_lease_is_taken_for_no_crash(scene, redis):
    options = {"offer": "work charge", "REACH_LEASE": None}
    broker, store = scene.proxy(), scene.proxy(redis.url)
    owner = scene.worker("--url", broker.url, REACH_STORE_URL=store.url, **options)
    running = [scene.send(name, {"gate": "gate"}) for name in ("work", "charge") * 4]
    for task in running:
        scene.started(task)
    scene.worker(**options)
    broker.cut()  # from now on, copies of them all go round and ask for the claims
    owner.wait_for("broker connection restored", count=2)

    store.refuse()
    redis.kill()
    time.sleep(11)
    redis.start()
    eventually_sync(lambda: leases(redis))  # the other worker is the first to find it again
    store.resume()
    owner.wait_for("store restored")
    assert scene.client.call("work", timeout=30).ok

    scene.open_gate()
    scene.ran_once_and_replied_once(*running)


def test_a_flush_in_the_middle_of_a_task_repeats_nothing_that_runs(scene, redis):
    scene.worker(offer="work charge")
    running = [scene.send(name, {"gate": "gate"}) for name in ("work", "charge")]
    for task in running:
        scene.started(task)

    redis.command("FLUSHALL")
    eventually_sync(lambda: leases(redis))
    scene.open_gate()

    assert scene.client.call("work", timeout=30).ok
    scene.ran_once_and_replied_once(*running)
    assert scene.client.task(running[0]).status() is Status.SUCCEEDED


def test_a_full_redis_ends_no_task(scene, redis):
    worker = scene.worker()
    task = scene.send("work", {"gate": "gate"})
    scene.started(task)

    redis.command("CONFIG", "SET", "maxmemory", "1")
    scene.open_gate()
    worker.wait_for("store lost")
    assert not scene.messages("replies")
    redis.command("CONFIG", "SET", "maxmemory", "0")

    scene.ran_once_and_replied_once(task)


def test_workers_follow_a_failover_behind_one_address(broker, redis, tmp_path):
    with (
        Redis(tmp_path / "replica", ["--repl-diskless-sync-delay", "0"]) as replica,
        Proxy(redis.url) as address,
        Scene(broker, tmp_path, store=address.url) as scene,
    ):
        redis.command("CONFIG", "SET", "repl-diskless-sync-delay", "0")
        replica.command("REPLICAOF", "127.0.0.1", redis.port)
        scene.worker(offer="charge")
        running = scene.send("charge", {"gate": "gate"})
        scene.started(running)
        assert scene.client.submit("charge").result(30).ok
        eventually_sync(lambda: replica.command("EXISTS", f"{scene.namespace}:task:{running}"))

        # As a DNS name does: new connections reach the new primary, and open ones stay where they are.
        replica.command("REPLICAOF", "NO", "ONE")
        address.lead_to(replica.port)
        redis.command("REPLICAOF", "127.0.0.1", replica.port)
        scene.open_gate()

        assert scene.client.submit("charge").result(30).ok
        scene.ran_once_and_replied_once(running)


def test_a_worker_that_alone_lost_redis_is_fenced_out(scene, redis):
    store, broker = scene.proxy(redis.url), scene.proxy()
    cut_off = scene.worker("--url", broker.url, REACH_STORE_URL=store.url)
    task = scene.send("work", {"gate": "gate"})
    scene.started(task)
    other = scene.worker()

    store.refuse()
    broker.cut()
    second = scene.started(task, 2)
    store.resume()
    eventually_sync(lambda: scene.journal.read("abort", pid=cut_off.pid))
    scene.open_gate()

    assert (second["pid"], scene.reply(task)["result"]) == (other.pid, second["run"])
    scene.stop(cut_off, other)
    assert len(scene.messages("replies")) == 1


@pytest.mark.parametrize(("step", "directed"), [("claim", None), ("review", "healthy")])
async def test_a_task_taken_as_redis_is_lost_goes_to_another_worker(
    where, redis, monkeypatch, step, directed
):
    monkeypatch.setenv("REACH_LEASE", "2")
    where, runs = where | {"store": redis.url}, []

    def agent(name):
        made = Agent(name)

        @made.capability("charge", repeatable=False)
        async def charge() -> None:
            runs.append(name)

        return made

    with Proxy(redis.url) as path:
        async with Client(**where) as client, Worker(agent("cut"), **where | {"store": path.url}) as cut:
            store, fabric = cut._runtime.store, cut._runtime.fabric
            ask = getattr(store, step)

            async def lose_redis_and_ask(*args):
                monkeypatch.setattr(store, step, ask)
                path.refuse()
                return await ask(*args)

            monkeypatch.setattr(store, step, lose_redis_and_ask)
            # Straight to the shared queue, where a directed task also lands once its lane is gone.
            await fabric.publisher.send(
                fabric.publisher.message_for(Request(task_id="t", capability="charge", agent=directed))
            )
            await eventually(lambda: not cut.ready)

            async with Worker(agent("healthy"), **where):
                await eventually(lambda: runs)
                assert (await client.task("t").result(30)).ok
            path.resume()
            await eventually(lambda: cut.ready and not cut._runtime.intakes[0].slots_taken)
    assert runs == ["healthy"]


@pytest.mark.parametrize("store", ["sqlite", "redis"])
def test_a_frozen_worker_is_fenced_out(broker, redis, tmp_path, store):
    with Scene(broker, tmp_path, store=redis.url if store == "redis" else None) as scene:
        # A charge in a thread is sure to succeed late. The coroutine may do so, or be cancelled first.
        offer = "work thread thread_charge charge"
        frozen = scene.worker("--url", f"{broker.url}?heartbeat=1", offer=offer)
        work, thread, charge, coroutine = (scene.send(name, {"gate": "gate"}) for name in offer.split())
        for task in (work, thread, charge, coroutine):
            scene.started(task)
        other = scene.worker(offer=offer)

        frozen.send_signal(signal.SIGSTOP)
        reruns = {task: scene.started(task, 2) for task in (work, thread)}
        assert {scene.reply(task)["error"]["code"] for task in (charge, coroutine)} == {"outcome_unknown"}
        scene.open_gate()
        replies = {task: scene.reply(task) for task in reruns}
        frozen.send_signal(signal.SIGCONT)
        frozen.wait_for("this run is void", count=2)
        eventually_sync(lambda: scene.journal.read("end", task=charge))

        # The late success of the charge settles its key. Its task keeps the state that was written first.
        late = eventually_sync(
            lambda: scene.client.call("thread_charge", {"gate": "gate"}, idempotency_key=charge).result
        )
        assert [run["run"] for run in scene.runs(charge)] == [late]
        assert scene.client.task(charge).status() is Status.FAILED
        scene.stop(frozen, other)
        assert (len(scene.runs(coroutine)), scene.client.task(coroutine).status()) == (1, Status.FAILED)
        for task, rerun in reruns.items():
            assert scene.messages("replies", task_id=task) == [replies[task]]
            assert scene.client.task(task).result(5).result == replies[task]["result"] == rerun["run"]

"""Ways in which task queues on RabbitMQ have failed their users, as far as a shared broker can show them."""

import asyncio
import time
from collections import Counter
from unittest.mock import patch

import aio_pika
import pytest
from pamqp import encode

from reach_mq import Client, ReachError, Status
from tests.support import eventually, eventually_sync


def test_handlers_that_outlast_the_heartbeat_run_once(scene):
    url = f"{scene.broker.url}?heartbeat=2"
    threaded, blocked = (scene.spawn("--url", url, offer=offer) for offer in ("thread", "block"))
    for worker in (threaded, blocked):
        worker.wait_for("worker ready")

    scene.ran_once_and_replied_once(*(scene.send(name, {"seconds": 10}) for name in ("thread", "block")))

    assert not threaded.logs("broker connection lost")
    assert "blocked the event loop" not in threaded.output
    (warning,) = (line for line in blocked.logs() if "blocked the event loop" in line["event"])
    assert warning["capability"] == "block"


def test_a_cut_in_the_middle_of_a_task_costs_no_run_and_no_slot(scene):
    proxy = scene.proxy()
    cut = scene.worker("--url", proxy.url, offer="single")
    task = scene.send("single", {"gate": "gate"})
    scene.started(task)
    idle = scene.worker(offer="single")

    proxy.cut()
    cut.wait_for("broker connection restored", count=2)
    # The other worker has met the copy, and its one slot is free all the same.
    assert scene.client.call("single", timeout=30).ok
    scene.open_gate()
    scene.reply(task)

    together = [scene.send("single", {"gate": "second"}) for _ in range(2)]
    assert {scene.started(each)["pid"] for each in together} == {cut.pid, idle.pid}
    scene.open_gate("second")
    scene.ran_once_and_replied_once(task, *together)


def test_a_task_that_kills_workers_is_dead_lettered_and_its_neighbours_succeed(scene):
    scene.declare("fatal")
    good = [scene.client.submit("fatal") for _ in range(10)]
    killer = scene.client.submit("fatal", {"exits": True})
    good += [scene.client.submit("fatal") for _ in range(10)]

    scene.worker("--processes", 1, offer="fatal", REACH_LEASE=3)

    reply = killer.result(120)
    assert (reply.status, reply.error.code) == (Status.FAILED, "crashed")
    assert len(scene.runs(killer.id)) == 3
    assert [task.result(60).status for task in good] == [Status.SUCCEEDED] * 20
    (letter,) = eventually_sync(lambda: scene.messages("dead.fatal"))
    assert (letter["task_id"], letter["error"]["code"]) == (killer.id, "crashed")


def test_a_short_delay_does_not_wait_behind_a_long_one(scene):
    scene.worker()
    long = scene.client.submit("work", delay=60)
    submitted = time.time()
    short = scene.client.submit("work", delay=1)

    assert short.result(30).ok
    assert scene.started(short.id)["at"] >= submitted + 0.99
    assert long.status() is Status.QUEUED


def test_a_retry_whose_publish_is_refused_is_not_lost(scene):
    worker = scene.worker()
    # A queue that takes nothing, beside the rung, makes the broker refuse what is published there.
    assert scene.client.call("work", {"fails": 1}).ok
    full = {"durable": True, "arguments": {"x-max-length": 0, "x-overflow": "reject-publish"}}
    scene.broker.api(scene.path("queues", "full"), "PUT", full)
    scene.delete("queues", "delay.125ms")
    binding = f"bindings/%2F/e/{scene.namespace}.delay.125ms/q/{scene.namespace}.full"
    scene.broker.api(binding, "POST", {"arguments": {"x-match": "all", "rung-0": "1"}})
    policy = {"pattern": f"^{scene.namespace}.delay", "definition": {"dead-letter-routing-key": "nowhere"}}
    scene.broker.api(scene.path("policies", "astray"), "PUT", policy)

    task = scene.client.submit("work", {"fails": 1})
    worker.wait_for("The broker refused a message")
    assert task.status() is Status.RETRYING
    scene.broker.api(scene.path("policies", "astray"), "DELETE")
    scene.delete("queues", "full")

    assert task.result(30).attempts == 2
    assert [run["attempt"] for run in scene.runs(task.id)] == [1, 2]


@pytest.mark.parametrize("args", [(), ("--processes", 2)], ids=["alone", "processes"])
def test_a_queue_with_other_arguments_stops_the_worker_and_keeps_its_messages(scene, args):
    queue = f"{scene.namespace}.cap.work"
    scene.broker.api(scene.path("queues", "cap.work"), "PUT", {"durable": True})
    message = {"routing_key": queue, "properties": {}, "payload": "kept", "payload_encoding": "string"}
    scene.broker.api("exchanges/%2F/amq.default/publish", "POST", message)

    worker = scene.spawn(*args)

    assert worker.wait() == 2
    said = " ".join(worker.output.split())
    assert queue in said and "x-max-priority" in said and "delete the queue" in said
    assert "Traceback" not in said
    assert scene.bodies("cap.work") == [b"kept"]


def test_an_urgent_task_runs_next_and_keeps_its_priority_on_retry(scene):
    scene.worker(offer="single")
    first = scene.client.submit("single", {"gate": "gate"}, priority=0)
    scene.started(first.id)
    rest = [scene.client.submit("single", {"gate": "second"}, priority=0) for _ in range(19)]
    urgent = scene.client.submit("single", {"fails": 1}, priority=9)

    scene.open_gate()
    scene.started(rest[0].id)
    eventually_sync(lambda: scene.messages("cap.single", task_id=urgent.id) or scene.runs(urgent.id)[1:])
    scene.open_gate("second")

    assert urgent.result(30).ok
    order = [run["task"] for run in scene.journal.read("start")]
    assert order[:2] == [first.id, urgent.id]
    # The retry's delay may end before the worker is free, or after.
    assert set(order[2:4]) == {urgent.id, rest[0].id}


async def test_sigterm_to_one_of_two_workers_runs_each_task_once(scene):
    leaving = scene.worker()
    # Short tasks run in waves, and the signal may fall between two. This one is sure to be under way.
    held = scene.client.submit("work", {"gate": "gate"})
    scene.started(held.id)
    scene.worker()

    async with Client(scene.broker.url, store=scene.store, namespace=scene.namespace) as client:
        calls = asyncio.gather(*(client.call("work", {"seconds": 0.05}) for _ in range(1000)))
        await eventually(lambda: len(scene.journal.read("start", pid=leaving.pid)) >= 50)
        leaving.terminate()
        (stopping,) = await eventually(lambda: leaving.logs("worker stopping"))
        scene.open_gate()
        replies = [*await calls, held.result(30)]

    assert leaving.wait() == 0
    assert stopping["running"] > 0
    assert Counter((reply.status, reply.attempts) for reply in replies) == {(Status.SUCCEEDED, 1): 1001}
    assert sorted(run["task"] for run in scene.journal.read("start")) == sorted(r.task_id for r in replies)


def test_params_over_the_limit_are_refused_and_disturb_no_other_call(scene):
    scene.worker()
    other = scene.client.submit("work", {"gate": "gate"})
    huge = {"gate": "x" * 17 * 2**20}

    reply = scene.client.call("work", huge)
    with pytest.raises(ReachError) as refusal:
        scene.client.submit("work", huge)

    assert (reply.status, reply.error.code, refusal.value.code) == (Status.REJECTED, "too_large", "too_large")
    scene.open_gate()
    assert other.result(30).ok and scene.client.call("work").ok


async def test_unreadable_messages_are_dead_lettered_and_the_next_task_runs(scene):
    worker = scene.worker(offer="single")
    bodies = [b"{not json", b'{"params": {"a": ' + b"[" * 100_000 + b"]" * 100_000 + b"}}", b"\xff\xfe", b""]
    spell = encode.short_string

    def misspell(name):
        return spell(name).replace(b"BAD", b"\xff\xfe\xfd")

    async with await aio_pika.connect(scene.broker.url) as connection:
        tasks = await (await connection.channel()).get_exchange(f"{scene.namespace}.tasks")
        for body in bodies:
            await tasks.publish(aio_pika.Message(body), "single")
        with patch.object(encode, "short_string", misspell):
            assert b"\xff" in encode.field_table({"BAD": 1})
            await tasks.publish(aio_pika.Message(b'{"task_id": "odd"}', headers={"BAD": 1}), "single")

    assert scene.reply(scene.send("single"))["status"] == "succeeded"
    letters = scene.messages("dead.single")
    assert [letter["error"]["code"] for letter in letters] == ["invalid_message"] * 5
    assert all("JSON" in letter["error"]["message"] for letter in letters[:4])
    assert "header" in letters[4]["error"]["message"]
    assert letters[1]["body"].encode() == bodies[1]
    assert not scene.runs("odd")
    assert not worker.logs("broker connection lost")


async def test_a_caller_whose_connection_is_cut_gets_its_reply(scene):
    worker, proxy = scene.worker(), scene.proxy()
    # With a store of its own, it can only learn the result from the broker.
    store = f"sqlite:///{scene.folder / 'other.db'}"
    async with Client(proxy.url, store=store, namespace=scene.namespace) as client:
        call = asyncio.create_task(client.call("work", {"gate": "gate"}, timeout=60))
        (run,) = await eventually(lambda: scene.journal.read("start"))

        proxy.refuse()
        scene.open_gate()
        await eventually(lambda: worker.logs("task ended"))
        proxy.resume()

        assert (await call).result == run["run"]
        assert (await client.call("work", timeout=30)).ok

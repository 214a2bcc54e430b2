"""`SyncClient` as a module global, and clients without a store."""

import asyncio
import subprocess
import sys
from contextlib import aclosing

import pytest

from reach_mq import Agent, Client, Context, ReachError, SyncClient, Worker
from reach_mq.settings import Settings
from tests.support import eventually

PROGRAM = """
import os, sys
from concurrent.futures import ThreadPoolExecutor
from reach_mq import SyncClient

client = SyncClient(sys.argv[1], store=sys.argv[2], namespace=sys.argv[3])

def check(word):
    task = client.submit("text.keywords", {"text": word})
    assert client.task(task.id).result(60).unwrap() == {"keywords": [word]}
    assert client.call("text.keywords", {"text": word}).unwrap() == {"keywords": [word]}

with ThreadPoolExecutor(8) as threads:
    list(threads.map(check, ["thread" + "x" * n for n in range(16)]))
children = []
for n in range(3):
    if not (pid := os.fork()):
        check("child" + "x" * n)
        sys.exit()
    children.append(pid)
assert [os.waitpid(pid, 0)[1] for pid in children] == [0, 0, 0]
check("parent")
"""


def test_one_global_client_serves_threads_and_forks_and_prints_nothing(reach, where):
    reach.spawn("worker", "workers.text").wait_for("worker ready")
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", PROGRAM, *where.values()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")


def test_without_a_broker_a_call_is_a_reply_and_a_submit_raises(closed_url):
    client = SyncClient(closed_url)
    try:
        reply = client.call("anything")
        assert (reply.status, reply.error.code) == ("failed", "unavailable")
        with pytest.raises(ReachError, match="reach broker up"):
            client.submit("anything")
    finally:
        client.close()


async def test_a_remote_broker_has_no_default_store_so_a_worker_refuses_to_start():
    agent = Agent("a")
    agent.capability("x")(lambda: None)
    with pytest.raises(ReachError, match="REACH_STORE_URL"):  # before it connects to anything
        await Worker(agent, url="amqp://127.0.0.2:1/").run()


async def test_a_client_without_a_store_does_all_but_look_tasks_up(where, monkeypatch):
    agent, stopped = Agent("a"), asyncio.Event()

    @agent.capability("talk")
    async def talk(ctx: Context, forever: bool = False):
        await ctx.emit("hello")
        try:
            await asyncio.sleep(100 * forever)
        except asyncio.CancelledError:
            stopped.set()
            raise

    # As if the broker were remote.
    monkeypatch.setattr(Settings, "store", property(lambda self: self.store_url))
    async with Worker(agent, **where), Client(where["url"], namespace=where["namespace"]) as client:
        task = await client.submit("talk", delay=0.1)
        assert ((await task.result(30)).ok, await task.status()) == (True, "succeeded")
        async with aclosing(client.stream("talk", {"forever": True})) as stream:
            assert await anext(stream) == "hello"
        await eventually(stopped.is_set)
        waiting = await client.submit("talk", delay=600)
        assert await waiting.status() == "queued"
        assert await waiting.cancel() == "cancelled"
        with pytest.raises(ReachError, match="REACH_STORE_URL"):
            await client.task(task.id).status()

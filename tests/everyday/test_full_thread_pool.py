"""Handlers have filled the loop's default pool with `asyncio.to_thread`. Our own work does not wait for it."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import trustme

from reach_mq import Client, Worker
from reach_mq.background import connect_by_name, in_our_thread
from reach_mq.history.index import Index
from reach_mq.protocol.errors import Unavailable
from reach_mq.server.outbound import AllowList
from reach_mq.store import store_for
from tests.support import Proxy, Redis, eventually, free_port
from tests.support.fleet import echo_agent

APP = """
import asyncio, atexit, pathlib, threading, time
from reach_mq import Agent

agent = Agent("hoarder")
kept = []
atexit.register(pathlib.Path("exit-handler-ran").touch)

def wait_for(gate):
    while not pathlib.Path(gate).exists():
        time.sleep(0.05)

@agent.capability("fill")
async def fill(awaited: bool) -> None:
    kept.append(asyncio.gather(*(asyncio.to_thread(wait_for, "gate") for _ in range(64))))
    print("filled")
    if awaited:
        await kept[-1]
"""


@pytest.fixture
async def full_pool():
    """Whatever is put in the default pool waits until the test has ended."""
    loop, test_ended = asyncio.get_running_loop(), threading.Event()
    loop.set_default_executor(ThreadPoolExecutor(1))
    filler = loop.run_in_executor(None, test_ended.wait)
    yield
    test_ended.set()
    await filler


def by_name(url):
    return url.replace("127.0.0.1", "localhost")


async def test_a_worker_starts_reconnects_and_stops(where, redis_server, full_pool):
    with Proxy(where["url"]) as broker, Proxy(redis_server.url) as store:
        where |= {"url": by_name(broker.url), "store": by_name(store.url)}
        async with asyncio.timeout(60), Worker(echo_agent(), **where) as worker, Client(**where) as client:
            assert (await client.call("echo", {"n": 1})).result == 1
            accepted = broker.accepted
            broker.cut()
            store.cut()
            await eventually(lambda: broker.accepted >= accepted + 4 and worker.ready)
            assert (await client.call("echo", {"n": 2})).result == 2


async def test_redis_over_tls_is_checked_against_the_name_in_its_url(tmp_path, full_pool):
    authority, port, ca, own = trustme.CA(), free_port(), tmp_path / "ca.pem", tmp_path / "redis.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("localhost").private_key_and_cert_chain_pem.write_to_path(own)
    options = f"--tls-port {port} --tls-cert-file {own} --tls-key-file {own} --tls-auth-clients no"
    named, unnamed = (
        store_for(f"rediss://{host}:{port}/0?ssl_ca_certs={ca}", "test", 60)
        for host in ("localhost", "127.0.0.1")
    )
    with Redis(tmp_path, options.split()):
        await named.open()
        assert await named.put_new("names", "a", "b") == "b"
        with pytest.raises(Unavailable, match="certificate"):
            await unnamed.open()
        await asyncio.gather(named.close(), unnamed.close())


async def test_the_gateway_looks_up_names_and_reads_its_history(tmp_path, full_pool):
    index = Index(tmp_path / "index.db")
    async with asyncio.timeout(30):
        assert "127.0.0.1" in await AllowList("localhost").addresses("localhost")
        await index.write(lambda db: db.execute("CREATE TABLE notes AS SELECT 7"))
        assert await index.read(lambda db: db.execute("SELECT * FROM notes").fetchone()) == (7,)


async def test_our_threads_do_not_wait_for_each_other_and_pass_errors_on():
    everyone = threading.Barrier(50)
    places = await asyncio.gather(*(in_our_thread(everyone.wait, 30) for _ in range(50)))
    assert sorted(places) == list(range(50))
    with pytest.raises(ZeroDivisionError):
        await in_our_thread(divmod, 1, 0)


async def test_each_address_of_a_name_is_tried(monkeypatch):
    addresses = [(0, 0, 0, "", (address, 0)) for address in ("::1", "127.0.0.1")]
    monkeypatch.setattr("socket.getaddrinfo", lambda *_: addresses)

    async def connect(address):
        if address == "::1":
            raise ConnectionRefusedError
        return address

    assert await connect_by_name("localhost", connect) == "127.0.0.1"


def filled_worker(scene, *args, awaited=False):
    (scene.folder / "app.py").write_text(APP)
    worker = scene.worker(*args, target="app.py")
    scene.client.submit("fill", {"awaited": awaited})
    return worker.wait_for("filled")


@pytest.mark.parametrize("awaited", [True, False], ids=["by a running task", "by one that has ended"])
def test_the_grace_period_holds_although_the_threads_never_end(scene, awaited):
    worker = filled_worker(scene, "--grace", 1, awaited=awaited)
    scene.stop(worker)
    assert worker.logs("worker stopped")


def test_threads_that_end_within_the_grace_period_leave_an_ordinary_exit(scene):
    worker = filled_worker(scene, "--grace", 600)
    worker.terminate()
    worker.wait_for("worker stopped")
    scene.open_gate()
    assert worker.wait() == 0
    assert (scene.folder / "exit-handler-ran").exists()

"""The broker goes away, or the way to it does."""

import asyncio
import time
from contextlib import closing

import aio_pika
import pytest
import trustme

from reach_mq import ReachError, Status, SyncClient
from reach_mq.transport.amqp.transport import AmqpTransport
from reach_mq.worker import janitor
from tests.edges.test_moving_tasks import hold_up_moves, relay_of, relaying, start_relaying, strand
from tests.faults.scene import Scene
from tests.faults.test_strict_broker import memory_alarm
from tests.support import Broker, eventually, eventually_sync, free_port
from tests.support.fleet import echo_agent


@pytest.fixture(scope="module")
def tls(tmp_path_factory):
    """A port, and the folder with an authority's certificate, the broker's, a client's and a stranger's."""
    folder, authority = tmp_path_factory.mktemp("tls"), trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    trustme.CA().cert_pem.write_to_path(folder / "stranger.pem")
    for name, identity in {"broker": "127.0.0.1", "client": "client.test"}.items():
        authority.issue_cert(identity).private_key_and_cert_chain_pem.write_to_path(folder / f"{name}.pem")
    return free_port(), folder


@pytest.fixture(scope="module")
def broker(tmp_path_factory, tls):
    port, folder = tls
    conf = f"""
listeners.ssl.default = 127.0.0.1:{port}
ssl_options.cacertfile = {folder / "ca.pem"}
ssl_options.certfile = {folder / "broker.pem"}
ssl_options.keyfile = {folder / "broker.pem"}
ssl_options.verify = verify_peer
ssl_options.fail_if_no_peer_cert = true
"""
    with Broker(tmp_path_factory.mktemp("outages"), conf) as broker:
        yield broker


def tls_url(tls, *, host="127.0.0.1", authority="ca.pem"):
    port, folder = tls
    client = folder / "client.pem"
    return (
        f"amqps://guest:guest@{host}:{port}/?cafile={folder / authority}&certfile={client}&keyfile={client}"
    )


def test_a_backlog_drains_after_the_broker_is_killed(scene, health):
    worker = scene.worker(*health.args, offer="work charge")
    backlog = [scene.client.submit("work", delay=4), scene.client.submit("charge", {"gate": "gate"})]
    backlog += [scene.client.submit("work", {"gate": "gate"}) for _ in range(100)]
    scene.started(backlog[1].id)
    time.sleep(2)  # RabbitMQ takes a moment to put a new quorum queue, here a rung, on record
    assert health.status("/readyz") == 200

    scene.broker.kill()
    health.becomes("/readyz", 503)
    assert health.status("/livez") == 200
    scene.open_gate()
    assert backlog[1].result(30).ok  # what was running ends and is recorded, with no broker
    refused = scene.client.call("work", timeout=1)
    assert (refused.status, refused.error.code) == (Status.FAILED, "unavailable")
    assert (health.status("/livez"), health.status("/readyz")) == (200, 503)
    scene.broker.start()

    health.becomes("/readyz", 200)
    assert all(task.result(60).ok for task in backlog)
    assert [len(scene.runs(task.id)) for task in backlog] == [1] * 102
    assert scene.client.call("work", agent="subject", timeout=30).ok
    scene.stop(worker)


def test_a_silent_connection_is_given_up(scene, health):
    proxy = scene.proxy()
    scene.worker("--url", f"{proxy.url}?heartbeat=1", *health.args)
    running = scene.send("work", {"gate": "gate"})
    scene.started(running)

    proxy.silence()
    backlog = [scene.send("work") for _ in range(20)]
    scene.open_gate()
    health.becomes("/readyz", 503)
    assert health.status("/livez") == 200
    proxy.resume()

    health.becomes("/readyz", 200)
    for task in (running, *backlog):
        assert scene.reply(task)["status"] == "succeeded"
        assert len(scene.runs(task)) == 1


def test_the_topology_returns_to_a_broker_that_has_lost_it(scene):
    proxy = scene.proxy()
    scene.worker("--url", proxy.url)
    client = scene.connect(proxy.url)
    assert client.call("work", {"fails": 1}).ok

    proxy.refuse()
    eventually_sync(
        lambda: not any(".directory." in q for q in scene.broker.names("queues", scene.namespace))
    )
    scene.broker.delete_namespace(scene.namespace)
    proxy.resume()

    eventually_sync(lambda: client.call("work", timeout=5).ok)
    assert client.call("work", {"fails": 1}, agent="subject", timeout=30).attempts == 2


def test_workers_and_clients_move_on_to_the_next_url(scene, closed_url):
    first, second = scene.proxy(), scene.proxy()
    urls = f"{closed_url}, {first.url},{second.url}"
    worker, client = scene.worker("--url", urls), scene.connect(urls)
    task = client.submit("work", {"gate": "gate"})
    scene.started(task.id)
    assert (first.connections, second.connections) == (4, 0)

    first.refuse()
    worker.wait_for("broker connection restored", count=2)
    scene.open_gate()

    assert task.result(30).ok and client.call("work", timeout=30).ok
    assert len(scene.runs(task.id)) == 1
    assert second.connections == 4


def test_a_submit_without_a_confirm_says_so_and_may_be_repeated(scene):
    scene.worker(offer="charge")
    proxy = scene.proxy()
    client = scene.connect(proxy.url)
    assert client.call("charge").ok

    proxy.silence()
    with pytest.raises(ReachError) as refusal:
        client.submit("charge")
    proxy.resume()

    error = refusal.value
    assert error.code == "unconfirmed"
    first = client.task(error.task_id).result(30)  # it did arrive, late
    again = client.submit("charge", idempotency_key=error.idempotency_key).result(30)
    assert (again.result, again.replayed) == (first.result, True)
    assert len(scene.journal.read("start", key=error.idempotency_key)) == 1


def test_a_worker_stops_cleanly_while_the_broker_is_silent(scene):
    proxy = scene.proxy()
    worker = scene.worker("--url", proxy.url, "--grace", 1)
    task = scene.client.submit("work", {"gate": "gate"})
    scene.started(task.id)

    proxy.silence()
    scene.stop(worker)
    proxy.refuse()

    scene.open_gate()
    scene.worker()
    assert task.result(30).attempts == 1
    assert "Traceback" not in worker.output


def test_tls_with_a_client_certificate_survives_a_cut(broker, tls, tmp_path):
    with Scene(broker, tmp_path) as scene:
        proxy = scene.proxy(tls_url(tls))
        worker, client = scene.worker("--url", proxy.url), scene.connect(proxy.url)
        task = client.submit("work", {"gate": "gate"})
        scene.started(task.id)

        proxy.cut()
        worker.wait_for("broker connection restored", count=2)
        scene.open_gate()

        assert task.result(30).ok and client.call("work", timeout=30).ok


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"authority": "stranger.pem"}, "cafile"),
        ({"host": "localhost"}, "mismatch"),
        ({"authority": "missing.pem"}, "missing.pem"),
    ],
    ids=["unknown-authority", "other-name", "missing-file"],
)
def test_tls_that_cannot_be_trusted_is_a_mistake_and_no_outage(scene, tls, options, cause):
    worker = scene.spawn("--url", tls_url(tls, **options))
    assert worker.wait() == 2
    assert cause in worker.output.replace("\n", "")
    assert "guest:guest" not in worker.output and "Traceback" not in worker.output


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [("guest:guest", "guest:hunter2", "password"), ("", "nowhere", "vhost")],
    ids=["password", "vhost"],
)
def test_a_refused_login_is_a_mistake_and_no_outage(scene, old, new, cause):
    url = scene.broker.url.replace(old, new) if old else scene.broker.url + new
    worker = scene.spawn("--url", url)
    assert worker.wait() == 2
    assert cause in worker.output and "hunter2" not in worker.output


def test_no_broker_is_named_without_its_password(closed_url):
    with pytest.raises(ReachError) as refusal:
        SyncClient(closed_url.replace(":guest@", ":hunter2@")).discover()
    assert refusal.value.code == "unavailable"
    assert "127.0.0.1" in str(refusal.value) and "hunter2" not in str(refusal.value)


def test_a_failed_connection_is_closed_or_it_would_warn_when_collected(closed_url, monkeypatch):
    made, init = [], aio_pika.Connection.__init__
    monkeypatch.setattr(aio_pika.Connection, "__init__", lambda c, url: made.append(c) or init(c, url))
    with closing(SyncClient(closed_url)) as client:
        assert client.call("work").error.code == "unavailable"
    assert [connection.is_closed for connection in made] == [True]


async def test_an_alarm_does_not_multiply_the_tasks_of_a_lane(fleet, broker, publishes, monkeypatch):
    monkeypatch.setattr(janitor, "ROUND", 0.05)
    monkeypatch.setattr(janitor, "MARK_PATIENCE", 1)
    await fleet.stop(await fleet.start(echo_agent(version="1")))
    await strand(fleet, range(20))
    go, pull, mark, marks = asyncio.Event(), AmqpTransport.pull, janitor.mark, []

    async def pull_later(*args):
        pulling.set()
        await go.wait()
        return await pull(*args)

    async def mark_and_note(store, lanes, *purpose):
        await mark(store, lanes, *purpose)
        marks.extend(lanes)

    pulling = asyncio.Event()
    monkeypatch.setattr(AmqpTransport, "pull", pull_later)
    agent = await fleet.start(echo_agent(version="2"))
    await pulling.wait()
    with memory_alarm(broker):
        monkeypatch.setattr(janitor, "mark", mark_and_note)
        go.set()
        await eventually(lambda: marks.count("echo@echo@1") > 40)
        assert publishes["echo"] == 1

    await eventually(lambda: len(set(agent.ran)) == 20)
    await fleet.stop(agent)
    assert (sorted(agent.ran), await fleet.depth("cap.echo")) == (list(range(20)), 0)


async def test_delayed_tasks_run_under_an_alarm(fleet, broker, monkeypatch):
    agent = await start_relaying(fleet, echo_agent())
    go = hold_up_moves(monkeypatch)
    for n in range(100):
        await fleet.client.submit("echo", {"n": n}, delay=0.1, reply=False)
    await eventually(lambda: len(relay_of(fleet, agent)._moves) == 100)
    for n in range(100, 110):
        await fleet.client.submit("echo", {"n": n}, delay=5, reply=False)

    with memory_alarm(broker):
        go.set()
        await eventually(lambda: len(agent.ran) == 110)
        assert not await relaying(fleet)

    await eventually(lambda: relaying(fleet))
    assert (await fleet.client.call("echo", {"n": 110}, timeout=30)).ok
    assert sorted(agent.ran) == list(range(111))

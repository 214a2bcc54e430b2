"""Fixtures for all tests. No test can reach a broker, a store or a REACH_HOME that it did not make."""

import os
import secrets
import signal

import pytest

from tests.support import Broker, Reach, Redis, free_port, program
from tests.support.servers import CACHE


@pytest.fixture(scope="session")
def broker(tmp_path_factory):
    """Shared by many tests. One that stops or reconfigures a broker starts a `Broker` of its own."""
    with Broker(tmp_path_factory.mktemp("rabbitmq")) as broker:
        yield broker


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session", autouse=True)
def closed_url(tmp_path_factory):
    """A broker URL that nothing answers. It is also the default for fixtures that outlive one test."""
    url = f"amqp://guest:guest@127.0.0.1:{free_port()}/"
    with pytest.MonkeyPatch.context() as patch:
        _isolate(patch, url, tmp_path_factory.mktemp("home"))
        yield url


@pytest.fixture(scope="session", autouse=True)
def children_hear_signals():
    """A run in the background or under nohup ignores these. Children inherit that, but not a handler."""
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


@pytest.fixture(autouse=True)
def reach_home(monkeypatch, closed_url, tmp_path_factory):
    home = tmp_path_factory.getbasetemp() / "homes" / secrets.token_hex(4)
    home.mkdir(parents=True)
    _isolate(monkeypatch, closed_url, home)
    return home


def _isolate(patch, url, home):
    for name in list(os.environ):
        if name.upper().startswith("REACH_") and not name.startswith("REACH_TEST_"):
            patch.delenv(name)
    patch.setenv("REACH_URL", url)
    patch.setenv("REACH_HOME", str(home))


@pytest.fixture
def fetched_home(reach_home):
    """A REACH_HOME where `reach broker up` has nothing to fetch. A broker left running there is killed."""
    from reach_mq.local.broker import RABBITMQ_VERSION, LocalBroker
    from reach_mq.local.node import Node

    program("rabbitmq-server", RABBITMQ_VERSION)
    (reach_home / "programs").symlink_to(CACHE / "programs")
    yield reach_home
    Node(LocalBroker(reach_home).folder).stop(grace=0)


@pytest.fixture
def namespace():
    return f"t{secrets.token_hex(5)}"


@pytest.fixture
def where(broker, namespace, tmp_path):
    """The arguments for `Client(**where)` and `Worker(agent, **where)`."""
    yield {"url": broker.url, "store": f"sqlite:///{tmp_path / 'store.db'}", "namespace": namespace}
    broker.delete_namespace(namespace)


@pytest.fixture
def reach(where, tmp_path):
    """The `reach` command, run in `tmp_path` against `where`."""
    env = {
        "REACH_URL": where["url"],
        "REACH_STORE_URL": where["store"],
        "REACH_NAMESPACE": where["namespace"],
    }
    command = Reach(tmp_path, env)
    yield command
    command.close()


@pytest.fixture
def offline_reach(tmp_path):
    """The `reach` command with no broker behind it."""
    command = Reach(tmp_path)
    yield command
    command.close()

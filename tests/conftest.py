"""Fixtures for all tests. No test can reach a broker, a store or a REACH_HOME that it did not make."""

import dataclasses
import gc
import os
import secrets
import shutil
import signal
import tempfile
from pathlib import Path

import pytest

from reach_mq.local.node import Ports
from reach_mq.transport.memory import BROKERS
from tests.support import Broker, ForkedReach, Postgres, Redis, forked, free_port, program
from tests.support.processes import ROOT
from tests.support.servers import CACHE, NO_SERVERS

pytest.register_assert_rewrite("tests.faults.scene")

# Tests never load a broker enough for more threads to help, and waking them takes a tenth of its time.
os.environ.setdefault("REACH_TEST_ERL_FLAGS", "+S 1:1 +SDcpu 1:1 +SDio 2")
# The idle threads of numpy and scikit-learn spin, in every process that imports them.
os.environ.setdefault("OMP_NUM_THREADS", "1")
SHARED_BROKER = pytest.StashKey()
# Brokers and stores sync every write. On a disk that is a quarter of their work, and no test cuts the power.
IN_MEMORY = Path("/dev/shm")
if IN_MEMORY.is_dir() and shutil.disk_usage(IN_MEMORY).free > 4 * 2**30:
    may_run_programs = not os.statvfs(IN_MEMORY).f_flag & os.ST_NOEXEC
    if may_run_programs:
        os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", str(IN_MEMORY))


@pytest.hookimpl(optionalhook=True)
def pytest_configure_node(node):
    """With `-n`, the controlling process starts one broker and one fork server for all processes that run tests."""
    config = node.config
    node.workerinput["fork_servers"] = {str(ROOT): forked.server_for(str(ROOT))}
    if os.environ.get(NO_SERVERS):
        return
    if SHARED_BROKER not in config.stash:
        folder = tempfile.TemporaryDirectory(
            prefix="reach-rabbitmq-", dir=os.environ.get("PYTEST_DEBUG_TEMPROOT")
        )
        config.add_cleanup(folder.cleanup)
        config.stash[SHARED_BROKER] = Broker(folder.name)
        config.add_cleanup(config.stash[SHARED_BROKER].close)
        config.stash[SHARED_BROKER].launch()
    shared = config.stash[SHARED_BROKER]
    node.workerinput["broker"] = str(shared.folder), dataclasses.astuple(shared.ports)


def pytest_configure(config):
    forked.SERVERS.update(getattr(config, "workerinput", {}).get("fork_servers", {}))
    # A run in the background or under nohup ignores these. Children inherit that, but not a handler.
    for number in (signal.SIGINT, signal.SIGHUP):
        if signal.getsignal(number) == signal.SIG_IGN:
            signal.signal(number, lambda *_: None)


def pytest_collection_finish():
    gc.freeze()  # What is imported by now stays, so the collector need not search it again and again.


@pytest.fixture(scope="session")
def broker(request, tmp_path_factory):
    """Shared by all tests. One that stops or reconfigures a broker starts a `Broker` of its own."""
    if shared := getattr(request.config, "workerinput", {}).get("broker"):
        folder, ports = shared
        yield Broker(folder, ports=Ports(*ports)).start()
    else:
        with Broker(tmp_path_factory.mktemp("rabbitmq")) as broker:
            yield broker


@pytest.fixture(scope="session")
def redis_server(tmp_path_factory):
    with Redis(tmp_path_factory.mktemp("redis")) as server:
        yield server


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    """Shared by tests, each of which takes a database from `create_database`."""
    with Postgres(tmp_path_factory.mktemp("postgres")) as server:
        yield server


@pytest.fixture
def url_of_store(request, tmp_path):
    """Gives the URL of a "sqlite", "redis" or "postgres" store."""

    def url_of(kind):
        if kind == "sqlite":
            return f"sqlite:///{tmp_path / 'store.db'}"
        return request.getfixturevalue({"redis": "redis_server", "postgres": "postgres"}[kind]).url

    return url_of


@pytest.fixture(scope="session", autouse=True)
def closed_url(tmp_path_factory):
    """A broker URL that nothing answers. It is also the default for fixtures that outlive one test."""
    url = f"amqp://guest:guest@127.0.0.1:{free_port()}/"
    with pytest.MonkeyPatch.context() as patch:
        _isolate(patch, url, tmp_path_factory.mktemp("home"))
        yield url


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
def where(request, namespace, tmp_path):
    """The arguments for `Client(**where)` and `Worker(agent, **where)`.

    They name RabbitMQ, unless the test is marked `in_memory` and not `on_broker`.
    """
    where = {"store": f"sqlite:///{tmp_path / 'store.db'}", "namespace": namespace}
    marks = {mark.name for mark in request.node.iter_markers()}
    if "in_memory" in marks and "on_broker" not in marks:
        yield {"url": f"memory://{namespace}", **where}
        BROKERS.pop(namespace, None)
    else:
        broker = request.getfixturevalue("broker")
        yield {"url": broker.url, **where}
        broker.delete_namespace(namespace)


@pytest.fixture
def where_env(where):
    """The same for a process."""
    return {
        "REACH_URL": where["url"],
        "REACH_STORE_URL": where["store"],
        "REACH_NAMESPACE": where["namespace"],
    }


@pytest.fixture
def reach(where_env, tmp_path):
    """The `reach` command, run in `tmp_path` against `where`."""
    command = ForkedReach(tmp_path, where_env)
    yield command
    command.close()


@pytest.fixture
def offline_reach(tmp_path):
    """The `reach` command with no broker behind it."""
    command = ForkedReach(tmp_path)
    yield command
    command.close()

"""The fault tests prove nothing unless the rig's faults are real."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from reach_mq.local.daemon import listening
from reach_mq.settings import Settings
from tests.support import Process, Proxy, Redis, eventually, eventually_sync, free_port
from tests.support.processes import ROOT
from tests.support.servers import RABBITMQ_VERSION, REDIS_VERSION, program


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_default_settings_lead_nowhere(tmp_path_factory):
    settings = Settings.load()
    assert settings.home.is_relative_to(tmp_path_factory.getbasetemp())
    assert not listening(int(settings.url.rstrip("/").rpartition(":")[2]))


def test_the_broker_is_the_version_asked_for(broker):
    assert broker.api("overview")["rabbitmq_version"].startswith(f"{RABBITMQ_VERSION}.")


def test_a_namespace_is_deleted_and_its_neighbour_is_not(broker, where):
    mine, neighbour = where["namespace"], where["namespace"] + "2"
    for name in (mine, neighbour):
        broker.api(f"queues/%2F/{name}.q", "PUT", {"durable": True})
        broker.api(f"exchanges/%2F/{name}.x", "PUT", {"type": "topic"})
    broker.delete_namespace(neighbour)
    assert broker.names("queues", neighbour) == broker.names("exchanges", neighbour) == []
    assert f"{mine}.q" in broker.ctl("list_queues", "name").split()


def test_redis_keeps_its_data_when_killed(tmp_path):
    with Redis(tmp_path) as server:
        server.command("SET", "kept", "yes")
        server.kill()
        assert not listening(server.port)
        assert server.start().command("GET", "kept") == "yes"


def test_the_proxy_goes_silent_cuts_refuses_and_resumes(redis_server):
    def ping():
        connection.sendall(b"PING\r\n")
        return connection.recv(100)

    with Proxy(redis_server.url) as proxy:
        with socket.create_connection(("127.0.0.1", proxy.port), timeout=30) as connection:
            assert ping() == b"+PONG\r\n"
            proxy.silence()
            connection.settimeout(0.3)
            with pytest.raises(TimeoutError):
                ping()
            connection.settimeout(30)
            proxy.resume()
            assert connection.recv(100) == b"+PONG\r\n"
            proxy.cut()
            assert connection.recv(100) == b""
        proxy.refuse()
        assert not listening(proxy.port)
        proxy.resume()
        with socket.create_connection(("127.0.0.1", proxy.port), timeout=30) as connection:
            assert ping() == b"+PONG\r\n"
        eventually_sync(lambda: proxy.connections == 0)


def test_an_orphan_ends_with_its_process(tmp_path):
    process = Process(["sh", "-c", "sleep 600 & echo $! started"], tmp_path / "log").wait_for("started")
    process.wait()
    orphan = int(process.output.split()[0])
    assert not gone(orphan)
    process.close()
    eventually_sync(lambda: gone(orphan))


def test_a_server_ends_with_a_run_that_is_killed(tmp_path):
    program("redis-server", REDIS_VERSION)  # The script needs it.
    script = "import os, sys, tests.support as s\n"
    script += "print(s.Redis(sys.argv[1]).start().pid, flush=True); os._exit(1)"
    run = subprocess.run([sys.executable, "-c", script, tmp_path], cwd=ROOT, capture_output=True, text=True)
    assert run.stdout, run.stderr
    eventually_sync(lambda: gone(int(run.stdout)))


def test_another_process_cannot_get_a_port_that_was_given_out():
    port = free_port()
    script = f"import tests.support.ports as p; p.PORTS = [{port}] * 500; p.free_port()"
    run = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert "No free port" in run.stderr


async def test_eventually_returns_the_value_or_fails():
    values = iter([None, 0, "done"])

    async def later():
        return next(values)

    assert await eventually(later) == "done"
    with pytest.raises(AssertionError, match="last returned"):
        await eventually(lambda: False, timeout=0)


def test_forked_commands_that_end_together_each_give_their_exit_code(offline_reach):
    commands = [offline_reach.spawn("no-such-command" if n % 2 else "--help") for n in range(8)]
    assert [command.wait() for command in commands] == [0, 2] * 4


def test_reach_runs_and_spawns_with_the_settings_of_where(reach, namespace):
    assert f'"{namespace}.tasks"' in reach.run("broker", "definitions").stdout
    process = reach.spawn("broker", "status", "--json")
    assert process.wait() == 3
    assert Path(process.logs()[0]["folder"]).parent == Path(os.environ["REACH_HOME"])
    with pytest.raises(AssertionError, match="exit code 3"):
        process.wait_for("worker ready")

"""`reach broker`, as a user runs it."""

import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pika
import psutil
import pytest

from reach_mq import topology
from reach_mq.local import LocalBroker, bundled
from reach_mq.local.daemon import Daemon, listening
from reach_mq.local.node import Node, Ports
from reach_mq.local.programs import fetch
from reach_mq.protocol.errors import ConfigError, Unavailable
from tests.support import ForkedReach, eventually_sync, free_port, program
from tests.support.servers import CACHE, RABBITMQ_VERSION

pytestmark = pytest.mark.slow


@pytest.fixture
def user(tmp_path):
    """Someone whose REACH_HOME is still empty, and has a space and Chinese in its path."""
    home = tmp_path / "Application Support" / "数据"
    command = ForkedReach(tmp_path, {"REACH_HOME": home})
    command.home = home
    yield command
    command.close()
    Node(home / "broker").stop(grace=0)


def up(reach, port=None, ui_port=None, **options):
    return reach.run(
        "broker", "up", "--port", port or free_port(), "--ui-port", ui_port or free_port(), **options
    )


def status(reach):
    return json.loads(reach.run("broker", "status", "--json").stdout)


def processes(home):
    server, epmd = (Daemon(home / "broker", name).process for name in ("rabbitmq", "epmd"))
    return [server, epmd, *server.children(recursive=True)]


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_up_status_down_and_up_again_keep_a_message(user):
    port, ui_port = free_port(), free_port()
    url = f"amqp://guest:guest@127.0.0.1:{port}/"
    cache = CACHE / "with space 数据"  # the programs too must work from such a path
    fetch("rabbitmq-server", "4.2", cache)
    user.home.mkdir(parents=True)
    (user.home / "programs").symlink_to(cache / "programs")
    first = up(user, port, ui_port)
    assert first.returncode == 0, first.stderr
    assert url in first.stdout
    assert f"export REACH_URL={url}" in first.stderr

    running = status(user)
    assert (running["running"], running["url"]) == (True, url)
    assert "RabbitMQ Management" in httpx.get(running["ui_url"], trust_env=False).text
    started = processes(user.home)
    addresses = {c.laddr.ip for p in started for c in p.net_connections() if c.status == "LISTEN"}
    assert addresses - {"::1"} == {"127.0.0.1"}

    again = up(user, port, ui_port)
    assert (again.returncode, again.stdout) == (0, first.stdout)
    elsewhere = up(user)
    assert elsewhere.returncode == 2
    assert f"already runs, with --port {port}" in elsewhere.stderr
    assert user.run("broker", "down", "--url", f"amqp://localhost:{free_port()}").returncode == 2

    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        channel = connection.channel()
        channel.exchange_declare("reach.tasks", passive=True)  # from definitions.json
        channel.confirm_delivery()
        channel.queue_declare("kept", durable=True)
        channel.basic_publish("", "kept", b"still here", pika.BasicProperties(delivery_mode=2))

    assert "queues are kept" in user.run("broker", "down").stdout
    eventually_sync(lambda: not any(map(alive, started)))
    assert status(user)["running"] is False

    second = user.run("broker", "up", "--ui-port", ui_port, env={"REACH_URL": url})
    assert (second.returncode, second.stderr) == (0, "Starting RabbitMQ.\n")
    with pika.BlockingConnection(pika.URLParameters(url)) as connection:
        assert connection.channel().basic_get("kept")[2] == b"still here"


def test_two_starts_at_once_after_a_crash_give_one_broker(offline_reach, fetched_home):
    ports = free_port(), free_port()
    assert up(offline_reach, *ports).returncode == 0
    server, epmd, *_ = processes(fetched_home)
    server.kill()
    eventually_sync(lambda: not listening(ports[0]))
    assert offline_reach.run("broker", "status").returncode == 3

    with ThreadPoolExecutor() as pool:
        one, other = pool.map(lambda _: up(offline_reach, *ports), range(2))
    assert (one.returncode, other.returncode) == (0, 0), one.stderr + other.stderr
    assert one.stdout == other.stdout
    assert not alive(epmd)


def test_status_and_down_when_nothing_runs(offline_reach):
    done = offline_reach.run("broker", "status")
    assert (done.returncode, done.stdout) == (3, "")
    assert "reach broker up" in done.stderr
    assert offline_reach.run("broker", "down").returncode == 0


@pytest.mark.parametrize("option", ["port", "ui_port"])
def test_a_port_in_use_is_named_before_anything_is_fetched(user, option):
    port = free_port()
    with socket.create_server(("127.0.0.1", port)):
        done = up(user, **{option: port})
    assert done.returncode == 2
    assert f"Port {port} is in use" in done.stderr
    assert f"--{option.replace('_', '-')} N" in done.stderr
    assert not (user.home / "programs").exists()


@pytest.fixture
def take_ports(monkeypatch):
    """`take_ports("ui")` takes that port as the next boot begins. Gives the growing list of their numbers."""
    launch, waiting, taken = Node.launch, [], []

    def take_and_launch(node, prefix, ports, conf=()):
        if waiting:
            taken.append(getattr(ports, waiting.pop(0)))
            stack.enter_context(socket.create_server(("127.0.0.1", taken[-1])))
        launch(node, prefix, ports, conf)

    monkeypatch.setattr(Node, "launch", take_and_launch)
    with ExitStack() as stack:
        yield lambda *names: waiting.extend(names) or taken


@pytest.mark.parametrize(("name", "option"), [("amqp", "--port"), ("ui", "--ui-port")])
def test_a_port_that_is_taken_during_the_boot_is_named(fetched_home, take_ports, name, option):
    taken, broker = take_ports(name), LocalBroker(fetched_home)
    with pytest.raises(ConfigError) as refusal:
        broker.up(free_port(), free_port())
    assert refusal.value.message.startswith(
        f"Port {taken[0]} is in use. Choose another with `reach broker up {option} N`."
    )
    assert "\n" not in refusal.value.message
    assert broker.status() is None and Daemon(broker.folder, "epmd").process is None


def test_an_internal_port_that_is_taken_is_chosen_again_and_at_last_named(fetched_home, take_ports):
    taken = take_ports("epmd", "distribution", "epmd")
    with pytest.raises(ConfigError, match="Run `reach broker up` again") as refusal:
        LocalBroker(fetched_home).up(free_port(), free_port())
    assert refusal.value.message.startswith(f"Port {taken[2]} is in use.")


def test_one_port_cannot_serve_both(reach_home):
    port = free_port()
    with pytest.raises(ConfigError, match="Give each its own"):
        LocalBroker(reach_home).up(port, port)


def test_a_url_that_is_not_the_local_broker_is_refused_without_its_password(offline_reach):
    done = offline_reach.run("broker", "down", "--url", f"amqps://me:hunter2@localhost:{free_port()}/")
    assert done.returncode == 2
    assert "only the broker on this machine" in done.stderr
    assert "hunter2" not in done.stderr


def test_a_home_that_cannot_be_written_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(ConfigError, match="Set REACH_HOME"):
        LocalBroker(tmp_path / "file").up(free_port(), free_port())


@pytest.mark.skipif(sys.platform != "linux", reason="glibc is Linux's")
def test_a_system_with_no_build_is_told_what_to_do_instead(user):
    done = up(user, env={"CONDA_OVERRIDE_GLIBC": "2.5"})
    assert done.returncode == 2
    assert "no build of rabbitmq-server 4.2 for this system" in done.stderr
    assert "docker compose up" in done.stderr


SLOW_TO_WAKE = """
import asyncio, atexit, os, time

wake = asyncio.SelectorEventLoop.call_soon_threadsafe

def note(what):
    with open(os.path.join(os.path.dirname(__file__), "notes"), "a") as notes:
        print(what, os.getpid(), file=notes)

def wake_and_lose_the_processor(loop, *args, **options):
    note("entered")
    handle = wake(loop, *args, **options)
    time.sleep(1)
    return handle

asyncio.SelectorEventLoop.call_soon_threadsafe = wake_and_lose_the_processor
atexit.register(note, "shutting-down")
print("Start-up can print too.")
"""


@pytest.mark.skipif(sys.platform != "linux", reason="glibc is Linux's")
def test_a_fetch_leaves_no_native_thread_in_python_to_crash_the_exit(tmp_path, monkeypatch, capfd):
    (tmp_path / "sitecustomize.py").write_text(SLOW_TO_WAKE)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("CONDA_OVERRIDE_GLIBC", "2.5")
    with pytest.raises(ConfigError, match="no build") as refusal:
        fetch("rabbitmq-server", RABBITMQ_VERSION, tmp_path)
    assert refusal.value.code == "unsupported_platform"
    # rattler's thread entered Python in one other process, which has ended without shutting Python down.
    (note,) = set((tmp_path / "notes").read_text().splitlines())
    what, pid = note.split()
    assert what == "entered" and not psutil.pid_exists(int(pid))
    assert capfd.readouterr() == ("", "")


@pytest.fixture
def stuck_fetch(user):
    """`reach broker up` and its installer, which waits for a proxy that never answers."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        proxy = f"http://127.0.0.1:{server.getsockname()[1]}"
        env = {"HTTPS_PROXY": proxy, "https_proxy": proxy, "NO_PROXY": None, "no_proxy": None}
        command = user.spawn("broker", "up", "--port", free_port(), "--ui-port", free_port(), env=env)
        with server.accept()[0]:
            (installer,) = psutil.Process(command.pid).children()
            yield command, installer
            if alive(installer):
                installer.kill()


def test_ctrl_c_ends_a_fetch_quietly(stuck_fetch):
    command, installer = stuck_fetch
    os.killpg(command.pid, signal.SIGINT)
    assert command.wait() == 130
    assert not alive(installer)
    assert command.output == "Looking for rabbitmq-server 4.2 on conda-forge. This happens once.\n"


def test_a_fetch_does_not_outlive_a_command_that_is_killed(stuck_fetch):
    command, installer = stuck_fetch
    command.kill()
    eventually_sync(lambda: not alive(installer), timeout=10)


def test_an_installer_that_is_killed_is_a_failed_fetch(stuck_fetch, user):
    command, installer = stuck_fetch
    installer.kill()
    assert command.wait() == 3
    assert "Could not fetch rabbitmq-server" in command.output
    assert not list(user.home.glob("programs/*/fetched"))


def test_no_network_is_named(user):
    proxy = f"http://127.0.0.1:{free_port()}"
    done = up(user, env={"HTTPS_PROXY": proxy, "https_proxy": proxy, "NO_PROXY": None, "no_proxy": None})
    assert done.returncode == 3
    assert done.stderr.startswith("Looking for rabbitmq-server 4.2")
    assert "Check the network" in done.stderr


def test_windows_is_told_what_to_do_instead(reach_home, monkeypatch):
    ports = free_port(), free_port()
    with monkeypatch.context() as patch, pytest.raises(ConfigError, match=r"WSL.*docker compose up"):
        patch.setattr(sys, "platform", "win32")
        LocalBroker(reach_home).up(*ports)


@pytest.mark.parametrize("content", ["{pid}", "", "not a pid", "-1", "9" * 30])
def test_a_stale_pid_file_never_kills_a_stranger(reach_home, content):
    broker = LocalBroker(reach_home)
    broker.folder.mkdir()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, cwd=broker.folder) as stranger:
        for name in ("rabbitmq.pid", "epmd.pid"):
            (broker.folder / name).write_text(content.format(pid=stranger.pid))
        assert broker.status() is None
        assert broker.down() is False
        assert stranger.poll() is None


def test_a_failed_boot_gives_the_reason_and_leaves_nothing_running(tmp_path):
    node, ports = Node(tmp_path), Ports(*(free_port() for _ in range(4)))
    with pytest.raises(Unavailable, match="no_such_setting"):
        node.start(program("rabbitmq-server", RABBITMQ_VERSION), ports, ["no_such_setting = 1"])
    assert not listening(ports.epmd)


def test_an_interrupted_fetch_starts_over_and_two_at_once_fetch_once(tmp_path):
    half_done = tmp_path / "programs" / "zlib-1"
    half_done.mkdir(parents=True)
    (half_done / "debris").touch()
    said = []
    with ThreadPoolExecutor() as pool:
        prefixes = set(pool.map(lambda _: fetch("zlib", "1", tmp_path, said.append), range(2)))
    assert prefixes == {half_done.resolve()}
    assert (half_done / "include" / "zlib.h").exists()
    assert not (half_done / "debris").exists()
    assert sum(line.startswith("Fetching") for line in said) == 1
    assert sorted(os.listdir(half_done.parent)) == ["zlib-1", "zlib-1.lock"]


def test_definitions_json_is_what_the_command_prints(offline_reach):
    printed = offline_reach.run("broker", "definitions").stdout
    assert json.loads(printed) == topology.definitions()
    assert (bundled("broker_config") / "definitions.json").read_text() == printed, (
        "Run: reach broker definitions > broker_config/definitions.json"
    )

"""RabbitMQ, a cluster of it, and Redis. Each keeps its ports and its data across restarts.

Every method blocks. From a coroutine that must keep running, use `asyncio.to_thread`.
"""

import functools
import os
import secrets
import subprocess
from pathlib import Path

import httpx
import redis
from platformdirs import user_cache_path

from reach_mq.local.daemon import Daemon, listening
from reach_mq.local.node import Node, Ports
from reach_mq.local.programs import fetch
from tests.support.ports import free_port
from tests.support.tether import tether
from tests.support.waiting import eventually_sync

# Both are read on import, before a fixture changes the environment.
CACHE = user_cache_path("reach-mq-tests", appauthor=False)
RABBITMQ_VERSION = os.environ.get("REACH_TEST_RABBITMQ") or "4.2"
REDIS_VERSION = "8"
NO_SERVERS = "REACH_TEST_NO_SERVERS"  # `make check` sets it
# One call, where the management API would need one for each queue and exchange.
# An exclusive queue is left to go with its connection.
DELETE_NAMESPACE = """
Ours = fun({resource, _, _, Name}) -> string:prefix(Name, "NAMESPACE.") =/= nomatch end,
[rabbit_amqqueue:delete(Q, false, false, <<"guest">>)
 || Q <- rabbit_amqqueue:list(<<"/">>), Ours(amqqueue:get_name(Q)), not rabbit_amqqueue:is_exclusive(Q)],
[rabbit_exchange:delete(X, false, <<"guest">>) || X <- rabbit_exchange:list_names(), Ours(X)],
ok"""


def program(package, version, cache=CACHE):
    """The folder of a conda-forge package, fetched once for all test runs."""
    if os.environ.get(NO_SERVERS):
        import pytest  # The benchmarks import this module where there is no pytest.

        pytest.skip(f"It needs {package}.")
    return fetch(package, version, cache)


class _Node(Node):
    management = True

    def _configure(self, ports, conf):
        super()._configure(ports, conf)
        if not self.management:
            (self.folder / "enabled_plugins").write_text("[].")
            lines = (self.folder / "rabbitmq.conf").read_text().splitlines(keepends=True)
            kept = (line for line in lines if not line.startswith("management."))
            (self.folder / "rabbitmq.conf").write_text("".join(kept))

    def environment(self, prefix, ports):
        return super().environment(prefix, ports) | {"ERL_FLAGS": os.environ.get("REACH_TEST_ERL_FLAGS", "")}


@functools.cache
def _http():
    # The API is plain HTTP. Without `verify`, no certificates are loaded.
    return httpx.Client(auth=("guest", "guest"), timeout=60, trust_env=False, verify=False)


class Server:
    def restart(self):
        """Stop it cleanly if it runs, and start it again."""
        self.stop()
        return self.start()

    def __enter__(self):
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_):
        self.close()

    def close(self):
        self.kill()


class Broker(Server):
    """`conf` holds extra lines for rabbitmq.conf, which are read at each start."""

    def __init__(
        self,
        folder,
        conf=(),
        *,
        version=RABBITMQ_VERSION,
        name="reach",
        epmd=None,
        epmd_port=None,
        ports=None,
    ):
        self.folder = Path(folder)
        self.conf = conf.splitlines() if isinstance(conf, str) else list(conf)
        self.version = version
        self.prefix = program("rabbitmq-server", version)
        self.node = _Node(self.folder, name, epmd)
        self.name = self.node.name
        self.ports = ports or Ports(free_port(), free_port(), free_port(), epmd_port or free_port())
        self.port, self.ui_port = self.ports.amqp, self.ports.ui
        self.url, self.ui_url = self.ports.url, self.ports.ui_url

    @property
    def pid(self):
        process = self.node.server.process
        return process and process.pid

    def without_management(self):
        """Call it before the start. The node then has no `api`, and boots with less work."""
        self.node.management = False
        return self

    def launch(self):
        if not self.pid:
            self.node.launch(self.prefix, self.ports, self.conf)
            tether(self.pid)
            tether(self.node.epmd.process.pid)

    def start(self):
        self.launch()
        self.node.wait()
        return self

    def stop(self):
        self.node.stop()

    def kill(self):
        self.node.stop(grace=0)

    def ctl(self, *args, tool="rabbitmqctl"):
        """Run rabbitmqctl against this node and return what it printed."""
        any_port = {"RABBITMQ_CTL_DIST_PORT_MIN": "0", "RABBITMQ_CTL_DIST_PORT_MAX": "0"}
        done = subprocess.run(
            [self.prefix / "lib/rabbitmq/sbin" / tool, "--quiet", *map(str, args)],
            env=self.node.environment(self.prefix, self.ports) | any_port,
            cwd=self.folder,
            capture_output=True,
            encoding="utf-8",
            timeout=120,
        )
        if done.returncode:
            raise RuntimeError(f"{tool} {args} exited with {done.returncode}:\n{done.stdout}{done.stderr}")
        return done.stdout

    def eval(self, expression):
        """Evaluate Erlang on the node. `rabbitmqctl eval` would start a whole Erlang system for that."""
        (erl_call,) = self.prefix.glob("lib/erlang/erts-*/bin/erl_call")
        cookie = (self.folder / ".erlang.cookie").read_text()
        command = [erl_call, "-address", f"127.0.0.1:{self.ports.distribution}", "-c", cookie, "-R", "-e"]
        answer = subprocess.run(command, input=f"{expression}.\n", capture_output=True, text=True, timeout=60)
        assert answer.stdout.startswith("{ok, "), answer.stdout + answer.stderr
        return answer.stdout.removeprefix("{ok, ").strip().removesuffix("}")

    def api(self, path, method="GET", json=None):
        """Call the management API, as in `api("queues/%2F")`. Return its JSON, or None for a 404."""
        response = _http().request(method, f"{self.ui_url}api/{path}", json=json)
        if response.status_code == 404:
            return None
        return response.raise_for_status().json() if response.content or response.is_error else None

    def names(self, kind, namespace):
        """The names of a namespace's "queues" or "exchanges"."""
        found = self.api(f"{kind}/%2F?columns=name&disable_stats=true")
        return sorted(item["name"] for item in found if item["name"].startswith(f"{namespace}."))

    def delete_namespace(self, namespace):
        """Exchanges go too, or every later declaration would have more to search."""
        self.eval(DELETE_NAMESPACE.replace("NAMESPACE", namespace))


class Cluster(Server):
    """Three brokers in `nodes`. `url` lists them all, as REACH_URL takes them."""

    def __init__(self, folder, conf=(), *, version=RABBITMQ_VERSION, size=3):
        folder = Path(folder)
        self.epmd = Daemon(folder, "epmd")
        shared = {"version": version, "epmd": self.epmd, "epmd_port": free_port()}
        self.nodes = [Broker(folder / f"node{n}", conf, name=f"node{n}", **shared) for n in range(size)]
        self.urls = [node.url for node in self.nodes]
        self.url = ",".join(self.urls)
        cookie = secrets.token_hex()
        for node in self.nodes:
            node.folder.mkdir(parents=True)
            (node.folder / ".erlang.cookie").touch(mode=0o600)
            (node.folder / ".erlang.cookie").write_text(cookie)
            node.conf.append("cluster_formation.peer_discovery_backend = classic_config")
            node.conf += [
                f"cluster_formation.classic_config.nodes.{n} = {peer.name}"
                for n, peer in enumerate(self.nodes, 1)
            ]

    def start(self):
        for node in self.nodes:  # together, since a node waits for its peers
            node.launch()
        for node in self.nodes:
            node.start()
        eventually_sync(lambda: self.running() == len(self.nodes), timeout=60)
        return self

    def running(self):
        """How many nodes run, as the first live one sees it."""
        witness = next(node for node in self.nodes if node.pid)
        return int(witness.eval("length(rabbit_nodes:list_running())"))

    def without_management(self):
        for node in self.nodes:
            node.without_management()
        return self

    def stop(self):
        for node in reversed(self.nodes):
            node.stop()
        self.epmd.stop(grace=0)

    def kill(self):
        for node in self.nodes:
            node.kill()
        self.epmd.stop(grace=0)


class Redis(Server):
    """Persistent, with no eviction. `options` are extra arguments, such as `["--appendonly", "no"]`."""

    def __init__(self, folder, options=()):
        self.folder = Path(folder)
        self.options = list(options)
        self.prefix = program("redis-server", REDIS_VERSION)
        self.daemon = Daemon(self.folder, "redis")
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}/0"

    @property
    def pid(self):
        process = self.daemon.process
        return process and process.pid

    def start(self):
        if not self.pid:
            defaults = f"--bind 127.0.0.1 --port {self.port} --appendonly yes --maxmemory-policy noeviction"
            self.daemon.start([self.prefix / "bin/redis-server", *defaults.split(), *self.options], {})
            tether(self.pid)
        self.daemon.wait_until(lambda: listening(self.port) and self._loaded())
        return self

    def stop(self):
        self.daemon.stop()

    def kill(self):
        self.daemon.stop(grace=0)

    def command(self, *args):
        with redis.Redis(host="127.0.0.1", port=self.port, decode_responses=True) as client:
            return client.execute_command(*args)

    def _loaded(self):
        try:
            return self.command("PING")
        except redis.AuthenticationError:
            return True
        except redis.ConnectionError:
            return False

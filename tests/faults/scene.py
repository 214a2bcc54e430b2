"""One test's corner of a broker: its workers, a client, the handlers' journal, and a view from outside."""

import base64
import json
import secrets
from contextlib import ExitStack
from functools import cached_property
from urllib.parse import quote

import httpx

from reach_mq import SyncClient
from tests.faults.journal import Journal
from tests.support import ForkedReach, Proxy, eventually_sync, free_port

LEASE = 4


class Scene(ExitStack):
    def __init__(self, broker, folder, *, store=None, namespace=None):
        super().__init__()
        self.broker, self.folder = broker, folder
        self.namespace = namespace or f"t{secrets.token_hex(5)}"
        self.store = store or f"sqlite:///{folder / 'store.db'}"
        self.journal = Journal(folder / "journal.jsonl")
        self.workers = []
        env = {"URL": broker.url, "STORE_URL": self.store, "NAMESPACE": self.namespace, "LEASE": LEASE}
        self.reach = ForkedReach(folder, {f"REACH_{name}": value for name, value in env.items()})
        self.callback(lambda: broker.pid and broker.delete_namespace(self.namespace))
        self.callback(self.reach.close)

    def spawn(self, *args, offer="work", target="tests.faults.subject", **env):
        """Start a worker with those of the subject's capabilities that `offer` names."""
        self.workers.append(self.reach.spawn("worker", target, *args, env={"OFFER": offer, **env}))
        return self.workers[-1]

    def worker(self, *args, **options):
        return self.spawn(*args, **options).wait_for("worker ready")

    def declare(self, offer="work"):
        """Leave the queues behind, with no worker."""
        self.stop(self.worker(offer=offer))

    def stop(self, *workers):
        for worker in workers:
            worker.terminate()
        for worker in workers:
            assert worker.wait() == 0, worker.output
            self.workers.remove(worker)

    def kill(self, worker):
        worker.kill()
        self.workers.remove(worker)

    @cached_property
    def client(self):
        return self.connect(self.broker.url)

    def connect(self, url):
        return self.enter_context(SyncClient(url, store=self.store, namespace=self.namespace))

    def proxy(self, url=None):
        return self.enter_context(Proxy(url or self.broker.url))

    def open_gate(self, gate="gate"):
        (self.folder / gate).touch()

    def runs(self, task_id):
        return self.journal.read("start", task=task_id)

    def started(self, task_id, count=1):
        """Wait for the task's `count`th run, and give its entry in the journal."""
        return eventually_sync(lambda: self.runs(task_id)[count - 1 :], 60)[0]

    # As a foreign client sees it, through the management API. Names are given without the namespace.

    def path(self, kind, name):
        return f"{kind}/%2F/{quote(f'{self.namespace}.{name}', safe='')}"

    def exists(self, kind, name):
        return f"{self.namespace}.{name}" in self.broker.names(kind, self.namespace)

    def delete(self, kind, name):
        assert self.exists(kind, name)
        self.broker.api(self.path(kind, name), "DELETE")

    @cached_property
    def reply_to(self):
        self.broker.api(self.path("queues", "replies"), "PUT", {"durable": True})
        return f"{self.namespace}.replies"

    def send(self, capability, params=None, **fields):
        """Publish a request whose replies can be counted, and give its task id."""
        task_id = secrets.token_hex(8)
        message = {
            "routing_key": capability,
            "properties": {"reply_to": self.reply_to, "correlation_id": task_id, "delivery_mode": 2},
            "payload": json.dumps({"task_id": task_id, "params": params or {}, **fields}),
            "payload_encoding": "string",
        }
        assert self.broker.api(f"{self.path('exchanges', 'tasks')}/publish", "POST", message)["routed"]
        return task_id

    def bodies(self, queue):
        """What waits in the queue. It stays there."""
        options = {"count": 10_000, "ackmode": "ack_requeue_true", "encoding": "base64"}
        messages = self.broker.api(f"{self.path('queues', queue)}/get", "POST", options)
        return [base64.b64decode(message["payload"]) for message in messages or []]

    def messages(self, queue, **fields):
        return [m for m in map(json.loads, self.bodies(queue)) if fields.items() <= m.items()]

    def reply(self, task_id):
        return eventually_sync(lambda: self.messages("replies", task_id=task_id), 60)[0]

    def ran_once_and_replied_once(self, *task_ids):
        """Stops the workers, so that no further copy can be hidden in one."""
        for task_id in task_ids:
            self.reply(task_id)
        self.stop(*self.workers)
        for task_id in task_ids:
            (run,) = self.runs(task_id)
            (reply,) = self.messages("replies", task_id=task_id)
            assert (reply["status"], reply["result"], reply["attempts"]) == (
                "succeeded",
                run["run"],
                run["attempt"],
            )
        for queue in self.broker.names("queues", self.namespace):
            name = queue.partition(".")[2]
            assert not (name.startswith(("cap.", "delay.", "dead")) and self.bodies(name)), name


class Health:
    """`args` gives a worker this health port."""

    def __init__(self):
        self.port = free_port()
        self.args = ("--health-port", self.port, "--health-host", "127.0.0.1")

    def status(self, path):
        try:
            url = f"http://127.0.0.1:{self.port}{path}"
            return httpx.get(url, trust_env=False, verify=False, timeout=10).status_code
        except httpx.ConnectError:
            return None

    def becomes(self, path, status):
        eventually_sync(lambda: self.status(path) == status, 60)

"""The servers and the workers of the chaos run, and the faults that befall them."""

import asyncio
import itertools
import signal
import time
from contextlib import suppress

import psutil

from tests.faults import audit, durable_audit, freezes
from tests.faults.journal import Journal
from tests.faults.stores import STORES
from tests.support import Broker, Cluster, ForkedReach, Proxy, eventually

NAMESPACE = "chaos"
WORKERS = 3  # that are killed. One more has only the groups and the schedule, and is frozen instead.
SHARING_AGENT = "tests.faults.sharing_agent"
AGENTS = ["tests.faults.chaos_agent", "tests.faults.durable_agent", SHARING_AGENT]
LONGEST_FREEZE, BETWEEN_FREEZES = 30, 20  # seconds
TIMED_TRIES = 10  # to catch a worker in the middle of a task


class Fleet:
    def __init__(self, stack, folder, rng, form):
        self.rng, self.journal = rng, Journal(folder / "journal.jsonl")
        # A long run spares the first worker, whose memory it watches.
        self._victims = range(1 if form.is_long else 0, WORKERS)
        cluster = form.queues == "quorum"
        self.broker = stack.enter_context(
            (Cluster if cluster else Broker)(folder / "rabbitmq").without_management()
        )
        self.nodes = list(self.broker.nodes) if cluster else [self.broker]
        self.store = STORES[form.store](stack, folder, form)
        # One set of proxies for each worker and one for the caller, each with another node first.
        self.proxies = [
            [stack.enter_context(Proxy(node.url)) for node in self.nodes[party:] + self.nodes[:party]]
            for party in range(WORKERS + 1)
        ]
        self.reach = ForkedReach(folder, {"REACH_STORE_URL": self.store.url, "REACH_NAMESPACE": NAMESPACE})
        stack.callback(self.reach.close)
        self.workers = [self.spawn(number) for number in range(WORKERS)]
        self.freezable = self.reach.spawn(
            "worker", SHARING_AGENT, "--url", ",".join(node.url for node in self.nodes)
        )
        for worker in [*self.workers, self.freezable]:
            worker.wait_for("worker ready")

    def url(self, party):
        return ",".join(proxy.url for proxy in self.proxies[party])

    def spawn(self, number):
        return self.reach.spawn("worker", *AGENTS, "--url", self.url(number))

    async def kill_worker(self):
        await self._kill(await self._busy_victim(), timed=False)

    async def _busy_victim(self):
        number, recent = self.rng.choice(self._victims), self.journal.tail()
        victim, since = self.workers[number], time.time() - 0.5
        with suppress(AssertionError):  # in the middle of a task, if one comes
            await eventually(lambda: _has_started_slow_task(recent, victim.pid, since), 5)
        with suppress(AssertionError):  # and of a durable step, if one comes before that task can end
            await eventually(lambda: durable_audit.is_in_a_step(recent.read(), victim.pid), 0.3)
        return number

    async def _kill(self, number, timed):
        self.workers[number].kill()
        self.journal.write("killed", victim=self.workers[number].pid, timed=timed)
        self.workers[number] = self.spawn(number)
        await asyncio.to_thread(self.workers[number].wait_for, "worker ready")

    async def kill_worker_and_time_it(self):
        """No other fault comes until its tasks run again, or are late."""
        recent = self.journal.tail()
        # A kill between two tasks would leave nothing to time. So the victim stands still while we look.
        for _ in range(TIMED_TRIES):
            victim = self.workers[number := await self._busy_victim()]
            victim.send_signal(signal.SIGSTOP)
            kill = {"event": "killed", "victim": victim.pid, "timed": True, "at": time.time()}
            if any(seconds == float("inf") for _, seconds in audit.restart_times([*recent.read(), kill])):
                await self._kill(number, timed=True)
                break
            victim.send_signal(signal.SIGCONT)
        for _ in range(audit.RESTART_LIMIT):
            if all(seconds < float("inf") for _, seconds in audit.restart_times(recent.read())):
                break
            await asyncio.sleep(1)

    async def freeze_worker(self, after):
        """This goes on beside the other faults. It lasts until one of its runs has been taken over."""
        if after:
            await after
            await asyncio.sleep(BETWEEN_FREEZES)
        recent = self.journal.tail()
        with suppress(AssertionError):  # in the middle of a grouped task, if one comes
            await eventually(lambda: _runs_grouped_task(recent, self.freezable.pid), 10)
        before = len(freezes.taken_over(recent.read()))
        self.freezable.send_signal(signal.SIGSTOP)
        self.journal.write("frozen", victim=self.freezable.pid)
        for _ in range(LONGEST_FREEZE):
            await asyncio.sleep(1)
            if len(freezes.taken_over(recent.read())) > before:
                break
        self.journal.write("thawed", victim=self.freezable.pid)
        self.freezable.send_signal(signal.SIGCONT)

    async def cut_worker(self):
        for proxy in self.proxies[self.rng.randrange(WORKERS)]:
            proxy.cut()

    async def cut_caller(self):
        for proxy in self.proxies[WORKERS]:
            proxy.cut()

    async def cut_store(self):
        await asyncio.to_thread(self.store.cut)

    async def kill_broker(self):
        node = self.rng.choice(self.nodes)
        await asyncio.to_thread(node.kill)
        await asyncio.to_thread(node.start)

    async def restart_broker(self):
        await asyncio.to_thread(self.rng.choice(self.nodes).restart)

    async def lose_node(self):
        await asyncio.to_thread(self.rng.choice(self.nodes).kill)

    async def kill_store(self):
        await self._lose_store_until(self.store.server.start)

    async def fail_over(self):
        await self._lose_store_until(self.store.promote_standby)

    async def _lose_store_until(self, recover):
        since = time.time()
        await asyncio.to_thread(self.store.server.kill)
        await asyncio.sleep(self.rng.uniform(0, 3))
        await asyncio.to_thread(recover)
        self.journal.write("store_was_down", since=since)

    def note_memory(self):
        """Of the processes that live through the whole run. The caller is this one."""
        pids = {"worker": self.workers[0].pid, "frozen worker": self.freezable.pid, "caller": None}
        for process, pid in pids.items():
            self.journal.write("memory", process=process, mib=psutil.Process(pid).memory_info().rss / 2**20)


def _runs_grouped_task(journal, pid):
    notes = [each for each in journal.read(pid=pid) if "run" in each and "tick" not in each]
    return "start" in {note["run"]: note["event"] for note in notes}.values()


def _has_started_slow_task(journal, pid, since):
    recent = itertools.takewhile(lambda entry: entry["at"] > since, reversed(journal.read()))
    return any((e["event"], e["pid"], e.get("kind")) == ("start", pid, "slow") for e in recent)

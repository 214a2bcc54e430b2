"""Runs tasks on four workers while workers, connections, the broker and Redis fail, then audits them all.

The seed fixes the tasks, the order of the faults and their targets. Timing is the machine's.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import ExitStack, suppress
from pathlib import Path
from unittest.mock import patch

from reach_mq import Client, ReachError, Reply
from reach_mq.store import store_for
from reach_mq.topology import Binding, Queue, Topology
from reach_mq.transport import transport_for
from reach_mq.transport.base import Consumer
from tests.faults import audit, durable_audit, durable_tasks, freezes, sharing_audit, sharing_tasks
from tests.faults.journal import Journal
from tests.support import Broker, Cluster, ForkedReach, Proxy, Redis, eventually

NAMESPACE = "chaos"
WORKERS = 3  # that are killed. One more has only the groups and the schedule, and is frozen instead.
TASKS = 20_000
WINDOW = 1000  # tasks under way at most
# Seconds without progress, after which what is left counts as lost. A rung may take 180 to try again.
PATIENCE = 200
# Each kind of task: its share in percent, its capability, and the least and most seconds that it takes.
UNGROUPED = {
    "quick": (48, "chaos.work", 0, 0.05),
    "slow": (5, "chaos.work", 1, 3),
    "flaky": (8, "chaos.work", 0, 0.05),
    "decline": (2, "chaos.work", 0, 0.05),
    "thread": (10, "chaos.thread", 0, 0.1),
    "charge": (13, "chaos.charge", 0, 0.4),
    **durable_tasks.KINDS,
}
KINDS = UNGROUPED | sharing_tasks.KINDS
CAPABILITIES = [
    "chaos.work",
    "chaos.thread",
    "chaos.charge",
    *durable_tasks.CAPABILITIES,
    *sharing_tasks.CAPABILITIES,
]
SHARING_AGENT = "tests.faults.sharing_agent"
AGENTS = ["tests.faults.chaos_agent", "tests.faults.durable_agent", SHARING_AGENT]
LONGEST_FREEZE, BETWEEN_FREEZES = 30, 20  # seconds
TWINS = 0.1  # the share of tasks that repeat the key of a recent one
# One round. Each fault has this many seconds' worth of tasks submitted around it.
FAULTS = {
    "kill_worker_and_time_it": 11,
    "kill_worker": 3,
    "cut_worker": 2,
    "cut_caller": 2,
    "cut_redis": 2,
    "kill_broker": 6,
    "restart_broker": 6,
    "kill_redis": 4,
}
HEADINGS = {"classic": "One node, classic queues", "quorum": "Three nodes, quorum queues"}


def plan_tasks(rng, count):
    tasks, bursts = [], sharing_tasks.plan_bursts(rng, count)
    for number in range(count - sum(map(len, bursts))):
        if tasks and rng.random() < TWINS:
            twin = rng.choice(tasks[-20:])
        else:
            (kind,) = rng.choices(list(UNGROUPED), [share for share, *_ in UNGROUPED.values()])
            twin = {"key": f"key-{number}", "kind": kind, "seconds": round(rng.uniform(*KINDS[kind][2:]), 3)}
        tasks.append({**twin, "task": f"task-{number}"})
    return sharing_tasks.mix(rng, tasks, bursts)


class Fleet:
    """The servers and the workers, and the faults that befall them."""

    def __init__(self, stack, folder, rng, cluster):
        self.rng, self.journal = rng, Journal(folder / "journal.jsonl")
        self.broker = stack.enter_context(
            (Cluster if cluster else Broker)(folder / "rabbitmq").without_management()
        )
        self.nodes = list(self.broker.nodes) if cluster else [self.broker]
        self.redis = stack.enter_context(Redis(folder / "redis", ["--appendfsync", "always"]))
        # One set of proxies for each worker and one for the caller, each with another node first.
        self.proxies = [
            [stack.enter_context(Proxy(node.url)) for node in self.nodes[party:] + self.nodes[:party]]
            for party in range(WORKERS + 1)
        ]
        self.reach = ForkedReach(folder, {"REACH_STORE_URL": self.redis.url, "REACH_NAMESPACE": NAMESPACE})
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

    async def kill_worker(self, timed=False):
        number = self.rng.randrange(WORKERS)
        victim, since = self.workers[number], time.time() - 0.5
        with suppress(AssertionError):  # in the middle of a task, if one comes
            await eventually(lambda: self._started_slow_task(victim.pid, since), 5)
        with suppress(AssertionError):  # and of a durable step, if one comes before that task can end
            await eventually(lambda: durable_audit.is_in_a_step(self.journal.read(), victim.pid), 0.3)
        victim.kill()
        self.journal.write("killed", victim=victim.pid, timed=timed)
        self.workers[number] = self.spawn(number)
        await asyncio.to_thread(self.workers[number].wait_for, "worker ready")

    async def kill_worker_and_time_it(self):
        """No other fault comes until its tasks run again, or are late."""
        await self.kill_worker(timed=True)
        for _ in range(audit.RESTART_LIMIT):
            if all(seconds < float("inf") for _, seconds in audit.restart_times(self.journal.read())):
                break
            await asyncio.sleep(1)

    async def freeze_worker(self, times):
        """This goes on beside the other faults. It lasts until one of its runs has been taken over."""
        for number in range(times):
            await asyncio.sleep(BETWEEN_FREEZES if number else 0)
            with suppress(AssertionError):  # in the middle of a grouped task, if one comes
                await eventually(lambda: self._runs_grouped_task(self.freezable.pid), 10)
            before = len(freezes.taken_over(self.journal.read()))
            self.freezable.send_signal(signal.SIGSTOP)
            self.journal.write("frozen", victim=self.freezable.pid)
            for _ in range(LONGEST_FREEZE):
                await asyncio.sleep(1)
                if len(freezes.taken_over(self.journal.read())) > before:
                    break
            self.journal.write("thawed", victim=self.freezable.pid)
            self.freezable.send_signal(signal.SIGCONT)

    async def cut_worker(self):
        for proxy in self.proxies[self.rng.randrange(WORKERS)]:
            proxy.cut()

    async def cut_caller(self):
        for proxy in self.proxies[WORKERS]:
            proxy.cut()

    async def cut_redis(self):
        await asyncio.to_thread(self.redis.command, "CLIENT", "KILL", "TYPE", "normal")

    async def kill_broker(self):
        node = self.rng.choice(self.nodes)
        await asyncio.to_thread(node.kill)
        await asyncio.to_thread(node.start)

    async def restart_broker(self):
        await asyncio.to_thread(self.rng.choice(self.nodes).restart)

    async def lose_node(self):
        await asyncio.to_thread(self.rng.choice(self.nodes).kill)

    async def kill_redis(self):
        since = time.time()
        await asyncio.to_thread(self.redis.kill)
        await asyncio.sleep(self.rng.uniform(0, 3))
        await asyncio.to_thread(self.redis.start)
        self.journal.write("store_was_down", since=since)

    def _runs_grouped_task(self, pid):
        events = Counter(entry["event"] for entry in self.journal.read(pid=pid) if "tick" not in entry)
        return events["start"] > events["end"] + events["abort"]

    def _started_slow_task(self, pid, since):
        recent = itertools.takewhile(lambda entry: entry["at"] > since, reversed(self.journal.read()))
        return any((e["event"], e["pid"], e.get("kind")) == ("start", pid, "slow") for e in recent)


class Caller:
    """Submits the tasks, and notes each reply as the caller, a topic's reader and the store have it."""

    def __init__(self, client, journal):
        self.client, self.journal = client, journal
        self.waiting, self.unheard = set(), set()
        self._window = asyncio.Semaphore(WINDOW)
        self._turns = defaultdict(asyncio.Lock)

    async def feed(self, tasks, seconds):
        began = time.monotonic()
        for number, task in enumerate(tasks):
            await asyncio.sleep(began + seconds * number / len(tasks) - time.monotonic())
            await asyncio.wait_for(self._window.acquire(), PATIENCE)
            self.waiting.add(following := asyncio.create_task(self._follow(task)))
            following.add_done_callback(self.waiting.discard)

    async def listen(self, transport, topology):
        (queue,) = topology.dead("chaos.unused")  # for the arguments of this queue type
        layout = [*topology.base(), Queue("tap", queue.arguments), Binding(topology.results, "tap", "#")]

        def hear(delivery):
            reply = Reply.model_validate_json(delivery.message.body)
            self.note("topic", reply)
            self.unheard.discard(reply.task_id)
            delivery.ack()

        await transport.subscribe(Consumer(lambda: layout, hear, prefetch=256))

    def note(self, witness, reply):
        outcome = reply.error.code if reply.error else reply.status.value
        self.journal.write("reply", witness=witness, task=reply.task_id, outcome=outcome, run=reply.result)

    async def _follow(self, task):
        self.journal.write("submitted", **task)
        self.unheard.add(task["task"])
        # The tasks of a group are sent one after another, which gives them the order of their notes.
        async with self._turns[task.get("group", task["task"])]:
            handle = await self._submit(task)
        reply, _ = await asyncio.gather(handle.result(), durable_tasks.attend(handle, task, self.journal))
        self.note("caller", reply)
        self._window.release()

    async def _submit(self, task):
        params, options = sharing_tasks.grouping(task)
        params |= {"kind": task["kind"], "seconds": task["seconds"]}
        options |= {"task_id": task["task"], "idempotency_key": task["key"], "topic": "done"}
        while True:
            try:
                return await self.client.submit(KINDS[task["kind"]][1], params, **options)
            except ReachError as error:  # the task is not accepted yet, so the caller tries again
                self.journal.write("refused", task=task["task"], code=error.code)
                await asyncio.sleep(0.5)


async def drive(fleet, topology, tasks, faults, rounds):
    ready_at = time.time()
    transport = transport_for([node.url for node in fleet.nodes], "chaos tap")
    await transport.open()
    async with Client(fleet.url(WORKERS), store=fleet.redis.url, namespace=NAMESPACE) as client:
        caller = Caller(client, fleet.journal)
        await caller.listen(transport, topology)
        # A node killed in the first half second of a quorum queue never recovers it. See docs/guarantees.md.
        await transport.declare([part for rung in range(6) for part in topology.rung(rung)])
        await transport.declare([part for capability in CAPABILITIES for part in topology.due(capability)])
        spans = [FAULTS.get(fault, 6) for fault in faults]
        edges = [len(tasks) * sum(spans[:n]) // sum(spans) for n in range(len(spans) + 1)]
        freezing = asyncio.create_task(fleet.freeze_worker(rounds))
        try:
            for fault, seconds, first, last in zip(faults, spans, edges, edges[1:], strict=False):
                feeding = asyncio.create_task(caller.feed(tasks[first:last], seconds))
                await asyncio.sleep(1)
                print(f"{last:>6} {fault.replace('_', ' ')}", file=sys.stderr)
                await getattr(fleet, fault)()
                fleet.journal.write("fault", name=fault)
                await feeding
            await freezing
            await eventually(lambda: not caller.waiting and not caller.unheard, PATIENCE)
            await eventually(lambda: not durable_audit.undos_owed(fleet.journal.read()), PATIENCE)
            fleet.journal.write("ticks_watched", since=ready_at)
            await eventually(
                lambda: not any(sharing_audit.no_tick_lost(freezes.excused(fleet.journal.read()))), PATIENCE
            )
        except (TimeoutError, AssertionError) as error:  # the audit names what is missing
            print(f"The run came to a halt. {error}", file=sys.stderr)
        for following in [*caller.waiting, freezing]:
            following.cancel()
    await transport.close()
    store = store_for(fleet.redis.url, NAMESPACE, 3600)
    for record in (await store.records([task["task"] for task in tasks])).values():
        if record.reply:
            caller.note("store", record.reply)
    await store.close()


def run(folder, *, tasks, rounds, seed, cluster):
    """Gives the figures, with `violations` empty if every promise held."""
    rng, queue_type = random.Random(seed), "quorum" if cluster else "classic"
    planned = plan_tasks(rng, tasks)
    faults = [fault for _ in range(rounds) for fault in rng.sample(list(FAULTS), len(FAULTS))]
    if cluster:  # the last round runs on two nodes, which can spare no other
        last_round = faults[-len(FAULTS) :]
        faults[-len(FAULTS) :] = ["lose_node", *(f for f in last_round if not f.endswith("broker"))]
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("REACH_TEST_") or not name.startswith("REACH_")
    }
    with patch.dict(os.environ, env, clear=True, REACH_QUEUE_TYPE=queue_type), ExitStack() as stack:
        fleet = Fleet(stack, Path(folder), rng, cluster)
        began = time.monotonic()
        asyncio.run(drive(fleet, Topology(NAMESPACE, queue_type), planned, faults, rounds))
        seconds = time.monotonic() - began
        ended = [worker.pid for worker in [*fleet.workers, fleet.freezable] if worker.returncode is not None]
    report = summarise(fleet.journal)
    if ended:
        report["violations"]["workers_live"] = [f"{pid} ended by itself" for pid in ended]
    if (
        report["tasks"] < tasks
        or sum(report["faults"].values()) < len(faults)
        or not report["sharing"]["ticks"]
    ):
        report["violations"]["ran_to_the_end"] = ["the run came to a halt"]
    return {"seed": seed, "queues": queue_type, "seconds": round(seconds), **report}


def summarise(journal):
    def count(field, event, **facts):
        return dict(Counter(entry[field] for entry in journal.read(event, **facts)))

    restarts = [seconds for _, seconds in audit.restart_times(journal.read())]
    return {
        "tasks": len(journal.read("submitted")),
        "faults": count("name", "fault"),
        "outcomes": count("outcome", "reply", witness="store"),
        "submits_repeated": count("code", "refused"),
        "runs": len(journal.read("start")),
        "effects_repeated": len(journal.read("end")) - len(count("key", "end")),
        "replies_repeated": len(journal.read("reply", witness="topic"))
        - len(count("task", "reply", witness="topic")),
        "restarts_timed": len(restarts),
        "slowest_restart": round(max(restarts, default=0), 1),
        "durable": durable_audit.figures(journal.read(), durable_tasks.KINDS),
        "sharing": sharing_audit.figures(journal.read()),
        "violations": {
            check: [f"{len(found)} in all", *found[:5]]
            for check, found in audit.violations(journal.read()).items()
        },
    }


def column(report):
    """The cells of one run for the table in docs/guarantees.md, by their labels."""
    faults, outcomes = Counter(report["faults"]), Counter(report["outcomes"])
    counts = {
        "Tasks": [report["tasks"]],
        "Faults, of which workers killed": [
            faults.total(),
            faults["kill_worker"] + faults["kill_worker_and_time_it"],
        ],
        "Checks that failed": [len(report["violations"])],
        "Succeeded": [outcomes["succeeded"]],
        "Failed, cancelled or `undone`, as planned": [
            sum(outcomes[code] for code in ("DECLINED", "SOLD_OUT", "cancelled", "undone"))
        ],
        "`outcome_unknown`": [outcomes["outcome_unknown"]],
        "Replies that came again on the topic": [report["replies_repeated"]],
        **durable_audit.rows(report["durable"]),
        **sharing_audit.rows(report["sharing"]),
        "Restarts after a timed kill": [report["restarts_timed"]],
    }
    return {
        **{label: "; ".join(f"{number:,}" for number in numbers) for label, numbers in counts.items()},
        "The slowest of them": f"{report['slowest_restart']} s",
        "Duration; the tasks are paced, so this is no measure of speed": f"{report['seconds']} s",
    }


def table(reports):
    columns = [column(report) for report in reports]
    lines = [f"| | {' | '.join(HEADINGS[report['queues']] for report in reports)} |"]
    lines.append(f"{'|---' * (len(reports) + 1)}|")
    lines += [f"| {label} | {' | '.join(each[label] for each in columns)} |" for label in columns[0]]
    return "\n".join(lines)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=TASKS)
    parser.add_argument("--rounds", type=int, default=4, help=f"of {len(FAULTS)} faults each")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=["node", "cluster"], help="one of the two runs")
    options = parser.parse_args()
    if options.tasks < 1 or options.rounds < 1:
        parser.error("--tasks and --rounds must be at least 1")
    reports = []
    for form in [options.only] if options.only else ["node", "cluster"]:
        folder = tempfile.mkdtemp(prefix=f"reach-chaos-{form}-")
        print(f"The journal and the logs are in {folder}, and stay if a check fails.", file=sys.stderr)
        report = run(
            folder, tasks=options.tasks, rounds=options.rounds, seed=options.seed, cluster=form == "cluster"
        )
        print(json.dumps(report, indent=2), flush=True)
        reports.append(report)
        if not report["violations"]:
            shutil.rmtree(folder)
    print(table(reports))
    return int(any(report["violations"] for report in reports))


if __name__ == "__main__":
    sys.exit(main())

"""The forms of the chaos run, and the tasks and faults that a seed gives for one."""

from typing import NamedTuple

from tests.faults import durable_tasks, sharing_tasks


class Form(NamedTuple):
    heading: str
    store: str
    queues: str = "classic"
    tasks: int = 20_000
    rounds: int = 4
    # A long one watches memory. Nineteen in twenty of its tasks are instant, so that it ends within about an hour.
    is_long: bool = False
    has_standby: bool = False


FORMS = {
    "node": Form("One node, Redis", "redis"),
    "cluster": Form("Three nodes, Redis", "redis", queues="quorum"),
    "postgres": Form("One node, PostgreSQL with a standby", "postgres", has_standby=True),
    "million": Form("A million, on PostgreSQL", "postgres", tasks=1_000_000, rounds=10, is_long=True),
}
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
KINDS = UNGROUPED | sharing_tasks.KINDS | {"instant": (0, "chaos.instant", 0, 0)}
CAPABILITIES = [
    "chaos.work",
    "chaos.instant",
    "chaos.thread",
    "chaos.charge",
    *durable_tasks.CAPABILITIES,
    *sharing_tasks.CAPABILITIES,
]
IN_A_TRANSACTION = 0.1  # on PostgreSQL, the share of the tasks that commit with a transaction of the caller
TWINS = 0.1  # the share of tasks that repeat the key of a recent one
# One round. Each fault has this many seconds' worth of tasks submitted around it.
FAULTS = {
    "kill_worker_and_time_it": 11,
    "kill_worker": 3,
    "cut_worker": 2,
    "cut_caller": 2,
    "cut_store": 2,
    "kill_broker": 6,
    "restart_broker": 6,
    "kill_store": 4,
}


def _varied_tasks(rng, count):
    tasks, bursts = [], sharing_tasks.plan_bursts(rng, count)
    for number in range(count - sum(map(len, bursts))):
        if tasks and rng.random() < TWINS:
            twin = rng.choice(tasks[-20:])
        else:
            (kind,) = rng.choices(list(UNGROUPED), [share for share, *_ in UNGROUPED.values()])
            twin = {"key": f"key-{number}", "kind": kind, "seconds": round(rng.uniform(*KINDS[kind][2:]), 3)}
        tasks.append({**twin, "task": f"task-{number}"})
    return sharing_tasks.mix(rng, tasks, bursts)


def plan_tasks(rng, form):
    tasks = _varied_tasks(rng, form.tasks // 20 if form.is_long else form.tasks)
    if form.store == "postgres":
        for task in rng.sample(tasks, int(len(tasks) * IN_A_TRANSACTION)):
            task["transaction"] = True
    if not form.is_long:
        return tasks
    names = (f"instant-{number}" for number in range(form.tasks - len(tasks)))
    instant = [[{"task": name, "key": name, "kind": "instant", "seconds": 0}] for name in names]
    return sharing_tasks.mix(rng, tasks, instant)


def plan_faults(rng, form):
    """One list for each round."""
    rounds = [rng.sample(list(FAULTS), len(FAULTS)) for _ in range(form.rounds)]
    if form.queues == "quorum":  # The last round runs on two nodes, which can spare no other.
        rounds[-1] = ["lose_node", *(fault for fault in rounds[-1] if not fault.endswith("broker"))]
    if form.has_standby:
        rounds[-1].insert(rounds[-1].index("kill_store") + 1, "fail_over")
    return rounds

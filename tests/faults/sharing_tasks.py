"""The grouped tasks of the chaos run. They come in bursts, so that they have to wait for each other."""

import itertools

CAPABILITIES = ["chaos.message", "chaos.durable_message", "chaos.document", "chaos.tick"]
# As `plan.KINDS`, but a share counts only among the kinds of one capability.
KINDS = {
    "message": (70, "chaos.message", 0, 0.3),
    "message_slow": (10, "chaos.message", 1, 3),
    "message_flaky": (17, "chaos.message", 0, 0.2),
    "message_declined": (3, "chaos.message", 0, 0.2),
    "message_steps": (50, "chaos.durable_message", 0, 0.4),
    "message_steps_flaky": (20, "chaos.durable_message", 0, 0.2),
    "message_steps_asleep": (30, "chaos.durable_message", 0, 0.2),
    "document": (85, "chaos.document", 0.1, 0.8),
    "document_flaky": (15, "chaos.document", 0, 0.2),
}
CONVERSATIONS, MESSAGES_IN_A_BURST = 200, 5
TENANTS, DOCUMENTS_IN_A_BURST, PER_TENANT = 5, 10, 3
TICK = 0.5  # seconds; a binary fraction, so that its multiples are exact


def plan_bursts(rng, count):
    """Of `count` tasks, a fifth are messages and a twentieth documents. Every fourth conversation is durable."""
    bursts = []
    for number in range(count // 5 // MESSAGES_IN_A_BURST):
        capability = "chaos.message" if number % 4 else "chaos.durable_message"
        bursts.append(_burst(rng, capability, f"conversation-{number % CONVERSATIONS}", MESSAGES_IN_A_BURST))
    for number in range(count // 20 // DOCUMENTS_IN_A_BURST):
        bursts.append(_burst(rng, "chaos.document", f"tenant-{number % TENANTS}", DOCUMENTS_IN_A_BURST))
    for number, task in enumerate(itertools.chain(*bursts)):
        task |= {"task": f"grouped-{number}", "key": f"grouped-{number}"}
    return bursts


def _burst(rng, capability, group, size):
    shares = {
        kind: share for kind, (share, its_capability, *_) in KINDS.items() if its_capability == capability
    }
    return [
        {"kind": kind, "seconds": round(rng.uniform(*KINDS[kind][2:]), 3), "group": group}
        for kind in rng.choices(list(shares), list(shares.values()), k=size)
    ]


def mix(rng, tasks, bursts):
    """Put each burst, whole, at a random place among the tasks."""
    places = [(rng.uniform(0, len(tasks)), burst) for burst in bursts]
    places += [(number, [task]) for number, task in enumerate(tasks)]
    return [task for _, some in sorted(places, key=lambda place: place[0]) for task in some]


def grouping(task):
    """What its `submit` needs in the params and in the options. A conversation is a param; a tenant is meta."""
    if "group" not in task:
        return {}, {}
    if is_message(task):
        return {"conversation": task["group"]}, {}
    return {}, {"meta": {"tenant": task["group"]}}


def is_message(task):
    return task["kind"].startswith("message")

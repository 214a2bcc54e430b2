"""What the journal of a chaos run must show. Each check takes its entries and yields the violations."""

from collections import Counter, defaultdict

from tests.faults import durable_audit, durable_tasks, freezes, memory_audit, sharing_audit, sharing_tasks
from tests.faults.journal import of

RESTART_LIMIT = 15
# The caller may fall back on the store, so only the topic shows that a reply was published.
WITNESSES = {"caller", "topic", "store"}
# A charge never starts again. The message of a tick or a grouped task may go to a worker that is frozen.
UNTIMED = {"charge", "tick", *sharing_tasks.KINDS}


def none_lost(entries):
    seen = defaultdict(set)
    for reply in of(entries, "reply"):
        seen[reply["task"]].add(reply["witness"])
    for task in of(entries, "submitted"):
        if missing := WITNESSES - seen[task["task"]]:
            yield f"{task['task']} has no reply at: {', '.join(sorted(missing))}"


def one_final_state(entries):
    states = defaultdict(set)
    for reply in of(entries, "reply"):
        states[reply["task"]].add((reply["outcome"], reply["run"]))
    for task, seen in states.items():
        if len(seen) > 1:
            yield f"{task} ended as {seen}"


def no_overlap(entries):
    running = {}
    for entry in entries:
        if entry["event"] == "start":
            if other := running.get(entry["key"]):
                yield f"{entry['key']} ran in {entry['pid']} while it still ran in {other['pid']}"
            running[entry["key"]] = entry
        elif entry["event"] in ("end", "abort"):
            running.pop(entry["key"], None)
        elif entry["event"] == "killed":
            running = {key: run for key, run in running.items() if run["pid"] != entry["victim"]}


def no_rerun_after_success(entries):
    """A success carries the id of its run, so that run must be the last of its key."""
    recorded = {reply["run"] for reply in of(entries, "reply") if reply["outcome"] == "succeeded"}
    done = set()
    for start in of(entries, "start"):
        if start["key"] in done:
            yield f"{start['key']} ran again after its success was recorded"
        if start["run"] in recorded:
            done.add(start["key"])


def unrepeatable_ran_once(entries):
    runs = Counter(start["key"] for start in of(entries, "start") if start["kind"] == "charge")
    for key, count in runs.items():
        if count > 1:
            yield f"{key} ran {count} times"


def none_ran_after_a_rollback(entries):
    for start in of(entries, "start"):
        if start["task"].startswith("rolled-back-"):
            yield f"{start['task']} ran"


def right_outcomes(entries):
    """Without this, a fabric that failed every task, or made up results, would pass."""
    tasks = {task["task"]: task for task in of(entries, "submitted")}
    finished = {(end["key"], end["run"]) for end in of(entries, "end")}
    killed = {kill["victim"] for kill in of(entries, "killed")}
    survivors = {start["key"] for start in of(entries, "start") if start["pid"] not in killed}
    durable = durable_audit.allowed_outcomes(entries, durable_tasks.KINDS)
    for reply in of(entries, "reply"):
        task = tasks[reply["task"]]
        is_declined = task["kind"] in ("decline", "message_declined")
        allowed = durable.get(task["task"]) or {"DECLINED" if is_declined else "succeeded"}
        if task["kind"] == "charge" and killed and task["key"] not in survivors:
            allowed.add("outcome_unknown")
        if reply["outcome"] not in allowed:
            yield f"{reply['task']}, a {task['kind']} task, ended as {reply['outcome']}"
        elif reply["outcome"] == "succeeded" and (task["key"], reply["run"]) not in finished:
            yield f"{reply['task']} has the result of no finished run of its key"


def restarts_in_time(entries):
    times = restart_times(entries)
    if not times:
        yield "no timed kill interrupted a task"
    for key, seconds in times:
        if seconds > RESTART_LIMIT:
            yield f"{key} started again after {seconds:.1f} s"


def restart_times(entries):
    """For each repeatable run that a timed kill cut short, its key and the seconds until the next run.

    A durable run need not come again if it was within an unrepeatable step, or if its task is cancelled in time.
    """
    running, waiting, times = {}, {}, []
    in_doubt = durable_audit.killed_in_unrepeatable_steps(entries)
    cancelled_at = {cancel["task"]: cancel["at"] for cancel in of(entries, "cancelling")}
    for entry in entries:
        if entry["event"] == "start" and entry["kind"] not in UNTIMED:
            running[entry["key"]] = entry
            if entry["key"] in waiting:
                times.append((entry["key"], entry["at"] - waiting.pop(entry["key"])))
        elif entry["event"] in ("end", "abort"):
            running.pop(entry["key"], None)
        elif entry["event"] == "killed" and entry["timed"]:
            for key, run in running.items():
                cancelled = cancelled_at.get(run["task"], float("inf")) <= entry["at"] + RESTART_LIMIT
                if run["pid"] == entry["victim"] and not cancelled and (run["pid"], key) not in in_doubt:
                    waiting[key] = entry["at"]
    return times + [(key, float("inf")) for key in waiting]


CHECKS = [
    none_lost,
    one_final_state,
    no_overlap,
    no_rerun_after_success,
    unrepeatable_ran_once,
    none_ran_after_a_rollback,
    right_outcomes,
    restarts_in_time,
    *durable_audit.CHECKS,
    *sharing_audit.CHECKS,
    memory_audit.flat_memory,
]


def violations(entries):
    entries = freezes.excused(entries)
    return {check.__name__: found for check in CHECKS if (found := list(check(entries)))}

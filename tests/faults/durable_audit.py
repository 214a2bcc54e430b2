"""What the journal of a chaos run must show of durable tasks. The checks are like those of `audit.py`."""

from collections import Counter, defaultdict

from tests.faults.journal import of

FAILURES = {"pay_declined": "DECLINED", "book_failed": "SOLD_OUT", "book_cancelled": "cancelled"}
WAITING_KINDS = ("wait_early", "wait_late", "race")


def no_finished_step_ran_again(entries):
    """A step has finished once a handler has had its value, or has gone on from its failure."""
    values, returned = {}, defaultdict(set)
    for entry in entries:
        step = entry.get("key"), entry.get("step")
        name = "`{1}` of {0}".format(*step)
        if entry["event"] == "step_began" and step in values:
            yield f"{name} ran again after it had finished"
        elif entry["event"] == "step_ended":
            returned[step].add(None if entry["raised"] else entry["id"])
        elif entry["event"] == "step_finished":
            if entry["value"] not in returned[step]:
                yield f"{name} gave what none of its runs had given"
            elif values.setdefault(step, entry["value"]) != entry["value"]:
                yield f"{name} gave two values"


def unrepeatable_step_began_once(entries):
    """Each `Fail` or `Retry` allows one more beginning."""
    barred = set()
    for entry in entries:
        if entry["event"] in ("step_began", "step_ended") and not entry["repeatable"]:
            step = entry["key"], entry["step"]
            if entry["event"] == "step_began":
                if step in barred:
                    yield f"`{entry['step']}` of {entry['key']} began again without a `Fail` or `Retry`"
                barred.add(step)
            elif entry["raised"] in ("Fail", "Retry"):
                barred.discard(step)


def no_signal_lost(entries):
    """The sender and every run of the handler must agree on whether the signal or the timeout has won."""
    signals = {signal["task"]: signal for signal in of(entries, "signalled")}
    heard = defaultdict(set)
    for end in of(entries, "wait_ended"):
        heard[end["key"]].add(end["data"])
    for task in of(entries, "submitted"):
        if task["kind"] not in WAITING_KINDS:
            continue
        if not (signal := signals.get(task["task"])):
            yield f"{task['task']} could not be signalled"
            continue
        won = signal["answer"] == "accepted" and heard[task["key"]] == {signal["data"]}
        too_late = signal["answer"] == "wait_timeout" and heard[task["key"]] == {None}
        if not (won or (too_late and task["kind"] == "race")):
            yield f"{task['task']} got {heard[task['key']] or 'nothing'}, and its sender `{signal['answer']}`"


def every_undo_ran_in_order(entries):
    for key, number in undos_owed(entries):
        yield f"undo {number} of {key} never ran to its end"
    failed, killed = _failed_keys(entries), set()
    handlers, latest = {}, {}  # by key: the process that runs its handler; the latest note of an undo
    for entry in entries:
        event, key = entry["event"], entry.get("key")
        if event == "killed":
            killed.add(entry["victim"])
        elif event == "start":
            handlers[key] = entry["pid"]
            if key in latest:
                yield f"{key} ran again after its undos had begun"
        elif event in ("end", "abort"):
            handlers.pop(key, None)
        elif event == "undo_began":
            if key not in failed:
                yield f"{key} was undone, but had not failed"
            elif key in handlers and handlers[key] not in killed:
                yield f"{key} was undone while its handler ran"
            elif key in latest and not _may_follow(latest[key], entry, killed):
                yield f"undo {entry['number']} of {key} began out of turn, after undo {latest[key]['number']}"
        if event in ("undo_began", "undo_ended"):
            latest[key] = entry


def _may_follow(earlier, undo, killed):
    """The next one down may, once this has ended. The same task may, as a retry or after a kill."""
    if undo["number"] == earlier["number"]:
        cut_short = earlier["event"] == "undo_ended" and not _is_final(earlier)
        return undo["task"] == earlier["task"] and (cut_short or earlier["pid"] in killed)
    return undo["number"] == earlier["number"] - 1 and _is_final(earlier)


def _is_final(note):
    return note["event"] == "undo_ended" and note["raised"] in (None, "Fail")


def _failed_keys(entries):
    """An unknown outcome is not undone until it is settled."""
    keys = {task["task"]: task["key"] for task in of(entries, "submitted")}
    kept = ("succeeded", "outcome_unknown")
    return {keys[reply["task"]] for reply in of(entries, "reply") if reply["outcome"] not in kept}


def undos_owed(entries):
    failed = _failed_keys(entries)
    due = {(undo["key"], undo["number"]) for undo in of(entries, "undo_registered") if undo["key"] in failed}
    return sorted(due - {(undo["key"], undo["number"]) for undo in entries if _is_final(undo)})


CHECKS = [no_finished_step_ran_again, unrepeatable_step_began_once, no_signal_lost, every_undo_ran_in_order]


def allowed_outcomes(entries, kinds):
    """How each task of these kinds may end, by its id."""
    ran = {start["task"] for start in of(entries, "start")}
    undone = {undo["key"] for undo in of(entries, "undo_began")}
    in_doubt = {key for _, key in killed_in_unrepeatable_steps(entries)}
    allowed = {}
    for task in of(entries, "submitted"):
        if task["kind"] in kinds:
            outcomes = allowed[task["task"]] = {FAILURES.get(task["kind"], "succeeded")}
            if task["key"] in in_doubt:
                outcomes.add("outcome_unknown")
            if task["key"] in undone and task["task"] not in ran:
                outcomes.add("undone")
    return allowed


def killed_in_unrepeatable_steps(entries):
    """The process and the key of each such run."""
    within = set()
    for entry in entries:
        if entry["event"] == "unrepeatable_entered":
            within.add((entry["pid"], entry["key"]))
        elif entry["event"] == "unrepeatable_left":
            within.discard((entry["pid"], entry["key"]))
    killed = {kill["victim"] for kill in of(entries, "killed")}
    return {(pid, key) for pid, key in within if pid in killed}


def is_in_a_step(entries, pid):
    latest = {entry["id"]: entry["event"] for entry in entries if entry["pid"] == pid and "id" in entry}
    return "step_began" in latest.values()


def figures(entries, kinds):
    """They show how much the checks had to look at."""
    events = Counter(entry["event"] for entry in entries)
    finished = Counter((step["key"], step["step"]) for step in of(entries, "step_finished"))
    began = Counter(
        (step["key"], step["step"]) for step in of(entries, "step_began") if not step["repeatable"]
    )
    return {
        "tasks": sum(task["kind"] in kinds for task in of(entries, "submitted")),
        "suspensions": events["suspended"],
        "steps_finished": len(finished),
        "steps_replayed": finished.total() - len(finished),
        "steps_killed": events["step_began"] - events["step_ended"],
        "unrepeatable_steps": len(began),
        "unrepeatable_steps_begun_again": began.total() - len(began),
        "signals": dict(Counter(signal["answer"] for signal in of(entries, "signalled"))),
        "signals_repeated": events["signal_repeated"],
        "undos": len({(undo["key"], undo["number"]) for undo in entries if _is_final(undo)}),
    }


def rows(figures):
    """For the table in docs/internals/chaos.md: each label with its numbers."""
    signals = figures["signals"]
    return {
        "Durable tasks, and their suspensions": [figures["tasks"], figures["suspensions"]],
        "Steps finished, replayed, and cut short by a kill": [
            figures[f"steps_{what}"] for what in ("finished", "replayed", "killed")
        ],
        "Unrepeatable steps, and new starts after `Fail` or `Retry`": [
            figures["unrepeatable_steps"],
            figures["unrepeatable_steps_begun_again"],
        ],
        "Signals accepted, and too late": [signals.get("accepted", 0), signals.get("wait_timeout", 0)],
        "Undos": [figures["undos"]],
    }

"""What the journal of a chaos run must show of groups and ticks. The checks are like those of `audit.py`."""

import itertools
import math
from collections import Counter, defaultdict

from tests.faults import freezes
from tests.faults.journal import of
from tests.faults.sharing_tasks import PER_TENANT, TICK, is_message

RECORDING = 3  # seconds with a store, within which a worker has recorded a run that has ended


def conversations_in_order(entries):
    """A run of a message starts only after a run of the one before, and before any of the one after."""
    messages = [task for task in _grouped(entries).values() if is_message(task)]
    numbers, sent, latest = {}, Counter(), Counter()
    for task in messages:
        sent[task["group"]] += 1
        numbers[task["task"]] = task["group"], sent[task["group"]]
    for start in of(entries, "start"):
        if start["task"] in numbers:
            group, number = numbers[start["task"]]
            if number - latest[group] not in (0, 1):
                yield f"message {number} of {group} started after message {latest[group]}"
            latest[group] = number


def no_group_over_its_limit(entries):
    for task, out in _out_at_first_starts(entries):
        if len(out) > (1 if is_message(task) else PER_TENANT):
            yield f"{task['group']} had {len(out)} tasks out: {', '.join(sorted(out))}"


def _out_at_first_starts(entries):
    """A task counts from its first start to its last note: also between retries, asleep, and after a kill."""
    tasks = _grouped(entries)
    notes = [each for each in entries if each["event"] in ("start", "end", "abort") and each["task"] in tasks]
    last_notes, out = {note["task"]: note for note in notes}, defaultdict(set)
    for note in notes:
        task = tasks[note["task"]]
        if task["task"] not in (its_group := out[task["group"]]):
            its_group.add(task["task"])
            yield task, set(its_group)
        if note is last_notes[task["task"]] and note["event"] != "start":
            its_group.discard(task["task"])


def _grouped(entries):
    return {task["task"]: task for task in of(entries, "submitted") if "group" in task}


def no_tick_doubled(entries):
    entries = _ticks_and_faults(entries)
    for earlier, later in _repeated_ticks(entries):
        if later["task"] != earlier["task"]:
            yield f"the tick at {later['tick']} made two tasks"
        elif later["attempt"] <= earlier["attempt"] or not _stopped_before_its_record(
            entries, earlier, later
        ):
            yield f"the tick at {later['tick']} ran again"


def _ticks_and_faults(entries):
    faults = ("killed", "frozen", "thawed", "store_was_down")
    return [entry for entry in entries if "tick" in entry or entry["event"] in faults]


def _repeated_ticks(entries):
    runs = defaultdict(list)
    for start in of(entries, "start"):
        if "tick" in start:
            runs[start["tick"]].append(start)
    return [pair for starts in runs.values() for pair in itertools.pairwise(starts)]


def _stopped_before_its_record(entries, run, next_run):
    """Whether its worker was killed or frozen in the run, or too soon after it to have recorded it."""
    end = next((end["at"] for end in of(entries, "end") if end["run"] == run["run"]), math.inf)
    stops = [(kill["victim"], kill["at"], kill["at"]) for kill in of(entries, "killed")]
    return any(
        victim == run["pid"]
        and run["at"] <= until
        and at <= next_run["at"]
        and _seconds_with_store(entries, end, at) <= RECORDING
        for victim, at, until in [*stops, *freezes.spans(entries)]
    )


def _seconds_with_store(entries, since, until):
    outages = (min(until, each["at"]) - max(since, each["since"]) for each in of(entries, "store_was_down"))
    return until - since - sum(max(seconds, 0) for seconds in outages)


def no_tick_lost(entries):
    """Nothing is excused: two workers are awake at all times, and the store is never away for 30 s."""
    ran = {end.get("tick") for end in of(entries, "end")}
    for tick in ticks_due(entries):
        if tick not in ran:
            yield f"the tick at {tick} never ran to its end"


def ticks_due(entries):
    """By the harness's clock, from when the workers were ready until the last fault and task were over."""
    return [
        number * TICK
        for watch in of(entries, "ticks_watched")
        for number in range(math.ceil(watch["since"] / TICK), math.floor(watch["at"] / TICK) + 1)
    ]


CHECKS = [conversations_in_order, no_group_over_its_limit, no_tick_doubled, no_tick_lost]


def figures(entries):
    """They show how much the checks had to look at, and how much they have excused."""
    tasks, excused = _grouped(entries), freezes.excused(entries)
    messages = [task for task in tasks.values() if is_message(task)]
    events = Counter(each["event"] for each in excused if "run" in each and each["task"] in tasks)
    documents_out = [len(out) for task, out in _out_at_first_starts(excused) if not is_message(task)]
    ticks = _ticks_and_faults(excused)
    return {
        "conversations": len({task["group"] for task in messages}),
        "messages": len(messages),
        "documents": len(tasks) - len(messages),
        "most_out_for_a_tenant": max(documents_out, default=0),
        "runs_repeated": events["start"] - len(tasks),
        "runs_killed": events["start"] - events["end"] - events["abort"],
        "ticks": len(ticks_due(entries)),
        "freezes": len(list(freezes.spans(entries))),
        "excused_frozen_runs": len(freezes.taken_over(entries)),
        "excused_tick_reruns": sum(
            _stopped_before_its_record(ticks, *pair) for pair in _repeated_ticks(ticks)
        ),
    }


def rows(figures):
    """For the table in docs/internals/chaos.md: each label with its numbers."""
    names = {
        "Conversations, and their messages": ["conversations", "messages"],
        "Documents, and the most that one tenant had out": ["documents", "most_out_for_a_tenant"],
        "Further runs of those tasks, and runs cut short by a kill": ["runs_repeated", "runs_killed"],
        "Ticks": ["ticks"],
        "Freezes": ["freezes"],
        "Excused: frozen runs that were taken over": ["excused_frozen_runs"],
        "Excused: ticks that ran again after a kill or a freeze": ["excused_tick_reruns"],
    }
    return {label: [figures[name] for name in some] for label, some in names.items()}

"""What a freeze excuses in the journal of a chaos run: the rest of a run that another worker has taken over."""

import math
from collections import defaultdict

from tests.faults.journal import of

THAWING = 3  # seconds after a thaw, in which a worker may not yet know that it has lost its tasks


def taken_over(entries):
    """The id of each such run, with the start of the run that took its place.

    That is a later attempt in another process, begun during the freeze or the thawing. The frozen run had not
    ended by then. It may even begin in the thawing, if it was frozen between its claim and its handler.
    """
    starts, found = defaultdict(list), {}
    for start in of(entries, "start"):
        starts[start["task"]].append(start)
    # The checks go by the order of the lines. Two notes of the same moment may have their times the other way round.
    lines = list(enumerate(entries))
    start_line = {entry["run"]: line for line, entry in lines if entry["event"] == "start"}
    end_line = {entry["run"]: line for line, entry in lines if entry["event"] in ("end", "abort")}
    for victim, since, until in spans(entries):
        for runs in starts.values():
            for run in (each for each in runs if each["pid"] == victim and each["at"] <= until):
                for other in runs:
                    if (
                        other["pid"] != victim
                        and since <= other["at"] <= until
                        and start_line[other["run"]] < end_line.get(run["run"], math.inf)
                        and other["attempt"] > run["attempt"]
                    ):
                        found.setdefault(run["run"], other)
    return found


def spans(entries):
    """The process of each freeze, its start, and the end of its thawing."""
    thaws = [thaw["at"] for thaw in of(entries, "thawed")]
    for freeze in of(entries, "frozen"):
        thawed_at = next((at for at in thaws if at >= freeze["at"]), math.inf)
        yield freeze["victim"], freeze["at"], thawed_at + THAWING


def excused(entries):
    """The journal as if each such run had been aborted just before the one that took its place."""
    successors = taken_over(entries)
    replaced = defaultdict(list)
    for run, successor in successors.items():
        replaced[successor["run"]].append(run)
    kept, begun, dropped = [], {}, set()
    for entry in entries:
        if entry["event"] == "start":
            begun[entry["run"]] = entry
            for run in replaced.get(entry["run"], ()):
                dropped.add(run)
                if run in begun:
                    kept.append(begun[run] | {"event": "abort", "at": entry["at"]})
        if entry["event"] == "reply" or entry.get("run") not in dropped:
            kept.append(entry)
    return kept

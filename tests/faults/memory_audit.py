"""What the journal of a long chaos run must show of memory, which is noted before each fault."""

from collections import defaultdict
from statistics import median

from tests.faults.journal import of

GROWTH = 1.1


def by_quarter(entries):
    """For each process, its median MiB in each quarter of the run."""
    sizes = defaultdict(list)
    for note in of(entries, "memory"):
        sizes[note["process"]].append(note["mib"])
    return {
        process: [round(median(mibs[len(mibs) * n // 4 : len(mibs) * (n + 1) // 4])) for n in range(4)]
        for process, mibs in sizes.items()
        if len(mibs) >= 4
    }


def flat_memory(entries):
    """In the first quarter, a process is still filling its caches."""
    for process, (_, second, _, last) in by_quarter(entries).items():
        if last > GROWTH * second:
            yield f"the {process} grew from {second} to {last} MiB"


def rows(quarters):
    return {
        f"MiB of the {process}, by quarter of the run": "; ".join(map(str, mibs))
        for process, mibs in quarters.items()
    }

"""Runs tasks on four workers while workers, connections, the broker and the store fail, then audits them all.

The seed fixes the tasks, the order of the faults and their targets. Timing is the machine's.
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import shutil
import sys
import tempfile
import time
from contextlib import ExitStack, aclosing
from pathlib import Path
from unittest.mock import patch

from reach_mq import Client
from reach_mq.store import store_for
from reach_mq.topology import Topology
from reach_mq.transport import transport_for
from tests.faults import durable_audit, freezes, sharing_audit
from tests.faults.caller import PATIENCE, Caller
from tests.faults.fleet import NAMESPACE, WORKERS, Fleet
from tests.faults.plan import CAPABILITIES, FAULTS, FORMS, plan_faults, plan_tasks
from tests.faults.report import summarise, table
from tests.support import eventually

READ_AT_ONCE = 5000


async def feed_under_faults(fleet, caller, form, tasks, rounds):
    spans = {fault: FAULTS.get(fault, 6) for fault in itertools.chain(*rounds)}
    total, passed, freezing = sum(spans[fault] for fault in itertools.chain(*rounds)), 0, None
    try:
        for faults in rounds:
            freezing = asyncio.create_task(fleet.freeze_worker(after=freezing))
            for fault in faults:
                first, last = (len(tasks) * edge // total for edge in (passed, passed + spans[fault]))
                passed += spans[fault]
                if form.is_long:
                    fleet.note_memory()
                feeding = asyncio.create_task(caller.feed(tasks[first:last], spans[fault], form.is_long))
                await asyncio.sleep(1)
                print(f"{last:>7} {fault.replace('_', ' ')}", file=sys.stderr)
                await getattr(fleet, fault)()
                fleet.journal.write("fault", name=fault)
                await feeding
        await freezing
    finally:
        freezing.cancel()


async def drive(fleet, form, tasks, rounds):
    ready_at, topology, journal = time.time(), Topology(NAMESPACE, form.queues), fleet.journal
    transport = transport_for([node.url for node in fleet.nodes], "chaos tap")
    await transport.open()
    async with (
        Client(fleet.url(WORKERS), store=fleet.store.url, namespace=NAMESPACE) as client,
        aclosing(Caller(client, journal, fleet.store.url)) as caller,
    ):
        await caller.listen(transport, topology)
        # A node killed in the first half second of a quorum queue never recovers it. See docs/reference/guarantees.md.
        await transport.declare([part for rung in range(6) for part in topology.rung(rung)])
        await transport.declare([part for capability in CAPABILITIES for part in topology.due(capability)])
        try:
            await feed_under_faults(fleet, caller, form, tasks, rounds)
            await eventually(lambda: not caller.waiting and not caller.unheard, PATIENCE)
            await eventually(lambda: not durable_audit.undos_owed(journal.read()), PATIENCE)
            journal.write("ticks_watched", since=ready_at)
            await eventually(
                lambda: not any(sharing_audit.no_tick_lost(freezes.excused(journal.read()))), PATIENCE
            )
        except (TimeoutError, AssertionError) as error:  # the audit names what is missing
            print(f"The run came to a halt. {error}", file=sys.stderr)
    await transport.close()
    store = store_for(fleet.store.url, NAMESPACE, 3600)
    for first in range(0, len(tasks), READ_AT_ONCE):
        records = await store.records([task["task"] for task in tasks[first : first + READ_AT_ONCE]])
        for record in records.values():
            if record.reply:
                caller.note("store", record.reply)
    await store.close()


def run(folder, form, seed):
    """Gives the figures, with `violations` empty if every promise held."""
    rng = random.Random(seed)
    tasks, rounds = plan_tasks(rng, form), plan_faults(rng, form)
    env = {
        name: value
        for name, value in os.environ.items()
        if name.startswith("REACH_TEST_") or not name.startswith("REACH_")
    }
    with patch.dict(os.environ, env, clear=True, REACH_QUEUE_TYPE=form.queues), ExitStack() as stack:
        fleet = Fleet(stack, Path(folder), rng, form)
        began = time.monotonic()
        asyncio.run(drive(fleet, form, tasks, rounds))
        seconds = time.monotonic() - began
        ended = [worker.pid for worker in [*fleet.workers, fleet.freezable] if worker.returncode is not None]
    report = summarise(fleet.journal)
    if ended:
        report["violations"]["workers_live"] = [f"{pid} ended by itself" for pid in ended]
    if (
        report["tasks"] < len(tasks)
        or sum(report["faults"].values()) < sum(map(len, rounds))
        or not report["sharing"]["ticks"]
    ):
        report["violations"]["ran_to_the_end"] = ["the run came to a halt"]
    return {"seed": seed, "heading": form.heading, "seconds": round(seconds), **report}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int)
    parser.add_argument("--rounds", type=int, help=f"of {len(FAULTS)} faults each")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--only", choices=FORMS, help="one form; without this, all but the million")
    options = parser.parse_args()
    sizes = {name: size for name in ("tasks", "rounds") if (size := getattr(options, name)) is not None}
    if any(size < 1 for size in sizes.values()):
        parser.error("--tasks and --rounds must be at least 1")
    reports = []
    for name in [options.only] if options.only else [name for name in FORMS if not FORMS[name].is_long]:
        folder = tempfile.mkdtemp(prefix=f"reach-chaos-{name}-")
        print(f"The journal and the logs are in {folder}, and stay if a check fails.", file=sys.stderr)
        report = run(folder, FORMS[name]._replace(**sizes), options.seed)
        print(json.dumps(report, indent=2), flush=True)
        reports.append(report)
        if not report["violations"]:
            shutil.rmtree(folder)
    print(table(reports))
    return int(any(report["violations"] for report in reports))


if __name__ == "__main__":
    sys.exit(main())

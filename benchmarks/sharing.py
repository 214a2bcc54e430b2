"""How fair groups are, what they cost, and how much of a provider's quota a budget uses.

    python -m benchmarks.sharing [fairness] [cost] [quota] [--only SQLite|Redis]

It starts its own RabbitMQ, and for each measurement a fresh store and fresh `reach worker`s. The table is that of
docs/performance.md. Run nothing else meanwhile.
"""

import argparse
import asyncio
import itertools
import random
import secrets
import sys
import tempfile
import time
from contextlib import ExitStack, asynccontextmanager, closing
from functools import partial
from pathlib import Path
from statistics import median

from benchmarks.durable import STORES, print_table
from benchmarks.shapes import paused
from benchmarks.sharing_agent import DOCUMENT_SLOTS, ROUND
from reach_mq import Client
from tests.support import Broker, Reach, Redis, eventually, provider_agent
from tests.support.provider import Provider

WINDOW = 128  # submits under way
PROBES, UNGROUPED_BACKLOG = 15, 10 * DOCUMENT_SLOTS  # tasks
FEW_GROUPS = 100
REQUESTS, TOKENS = 10, 3000  # the provider's limits, for each second of its period
# For each limit, the estimate of a call that meets it first. A call uses from half to all of its estimate.
ESTIMATES = {"requests": 200, "tokens": 800}
CALL_SECONDS = 0.1, 0.5
PATIENCE = 600


@asynccontextmanager
async def fleet(broker, store_name, module="benchmarks.sharing_agent", workers=1):
    """Gives a client. What a measurement leaves behind must not slow the next."""
    namespace = f"b{secrets.token_hex(4)}"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        store = f"sqlite:///{folder / 'store.db'}"
        if store_name == "Redis":
            store = stack.enter_context(Redis(folder / "redis")).url
        env = {"REACH_URL": broker.url, "REACH_STORE_URL": store, "REACH_NAMESPACE": namespace}
        reach = stack.enter_context(closing(Reach(folder, env)))
        for worker in [reach.spawn("worker", module, "--log-format", "json") for _ in range(workers)]:
            worker.wait_for("worker ready")
        async with Client(broker.url, store=store, namespace=namespace) as client:
            await client.discover()
            yield client


async def submit_all(client, capability, all_params, **options):
    async def submit():
        for params in all_params:
            await client.submit(capability, params, reply=False, **options)

    await asyncio.gather(*(submit() for _ in range(WINDOW)))


async def count_parked(client, capability):
    return await (await client._backend.fabric.store()).parked(capability)


async def rounds_waited(client, capability):
    """From just before a small tenant's call to the first line of its handler."""
    start = time.monotonic()
    reply = await client.call(capability, meta={"tenant": "small"}, timeout=PATIENCE)
    return (reply.unwrap() - start) / ROUND


async def fairness(new_fleet, options):
    """Like the other cases, it gives rows of the table, as (label, goal, cell)."""

    async def build_backlog(capability, count):
        async with paused(client, capability):
            await submit_all(client, capability, itertools.repeat({}, count), meta={"tenant": "large"})

    async with new_fleet() as client:
        await build_backlog("document", UNGROUPED_BACKLOG)
        ungrouped = await rounds_waited(client, "document")
        await build_backlog("document.grouped", options.backlog)
        parked, waits = await count_parked(client, "document.grouped"), []
        for _ in range(PROBES):
            await asyncio.sleep(random.uniform(0, ROUND))  # so that they come at any point of a round
            waits.append(await rounds_waited(client, "document.grouped"))
        if not (left := await count_parked(client, "document.grouped")):
            raise SystemExit("The backlog ran out before the last call. Raise --backlog.")
    return [
        ("One tenant's parked tasks: before the calls, after them", "", f"{parked:,}; {left:,}"),
        ("Rounds until another's starts, median", "", f"{median(waits):.2f}"),
        ("Rounds until another's starts, at worst", "2 or less", f"{max(waits):.2f}"),
        (f"The same without `group_by`, behind only {UNGROUPED_BACKLOG}", "", f"{ungrouped:.2f}"),
    ]


async def submit_and_drain(new_fleet, tasks, groups):
    """The seconds that each of the two takes. The worker is paused at first, so that tasks are really parked."""
    capability = "message.grouped" if groups else "message"

    async def drained_at():
        count, last_at = (await client.call("progress", timeout=PATIENCE)).unwrap()
        if count > tasks:
            raise SystemExit(f"{tasks:,} tasks made {count:,} runs.")
        return count == tasks and last_at

    async with new_fleet() as client:
        async with paused(client, capability):
            all_params = ({"conversation": number % (groups or tasks)} for number in range(tasks))
            start = time.monotonic()
            await submit_all(client, capability, all_params)
            await eventually(lambda: not client._backend.fabric.parked.busy)  # the last heads are being sent
            submitting = time.monotonic() - start
            if (parked := await count_parked(client, capability)) != tasks - (groups or tasks):
                raise SystemExit(f"Of {tasks:,} tasks in {groups:,} groups, {parked:,} are parked.")
            start = time.monotonic()
        return submitting, await eventually(drained_at, PATIENCE + tasks / 50) - start


async def cost(new_fleet, options):
    """The three take turns, so that with several rounds a slow spell of the machine hits them alike."""
    tasks, many = options.tasks, options.groups
    labels = {0: "no groups", FEW_GROUPS: f"{FEW_GROUPS} groups", many: f"{many:,} groups"}
    rounds = [
        {groups: await submit_and_drain(new_fleet, tasks, groups) for groups in labels}
        for _ in range(options.rounds)
    ]
    rows, seconds = [], {}
    for groups, label in labels.items():
        submitting, draining = map(median, zip(*(each[groups] for each in rounds), strict=True))
        seconds[groups] = submitting + draining
        rates = "; ".join(f"{tasks / each:,.0f}" for each in (submitting, draining, seconds[groups]))
        rows.append((f"Tasks a second in {label}: submitted, drained, both", "", rates))
    growth = seconds[many] / seconds[FEW_GROUPS]
    rows.append((f"A task's time in {labels[many]}, to {FEW_GROUPS}", "1× or less", f"{growth:.2f}×"))
    for groups in (FEW_GROUPS, many):
        share = seconds[0] / seconds[groups]
        rows.append((f"The rate in {labels[groups]}, to no groups", "60% or more", f"{share:.0%}"))
    return rows


async def use_quota(client, unit, capability, options):
    """Keep more calls waiting than the provider allows. The first period is left out, since it starts empty."""
    period, estimate, pids = options.period, ESTIMATES[unit], set()

    async def keep_calling():
        while time.monotonic() < until:
            params = provider.as_params() | {"budget": unit, "estimate": estimate}
            params |= {"tokens": random.randint(estimate // 2, estimate)}
            params |= {"seconds": random.uniform(*CALL_SECONDS)}
            reply = await client.call(capability, params, meta={"tenant": "any"}, timeout=PATIENCE)
            if not reply.error or reply.error.code != "REFUSED":  # the provider counts those
                pids.add(reply.unwrap())

    with Provider(period, requests=REQUESTS * period, tokens=TOKENS * period) as provider:
        since = time.monotonic() + period
        until = since + options.periods * period
        await asyncio.gather(*(keep_calling() for _ in range(3 * provider_agent.SLOTS)))
    if len(pids) != 3:
        raise SystemExit(f"Three workers were to call the provider, but {len(pids)} did.")
    answers = f"{len(provider.served):,}; {len(provider.refused):,}"
    return [
        (f"Short of {unit}: quota used", "90% or more", f"{provider.share_used(unit, since, until):.1%}"),
        (f"Short of {unit}: calls served, and 429s", "no 429", answers),
    ]


async def quota(new_fleet, options):
    """Two providers at once, each with its own budget and capability."""
    async with new_fleet(provider_agent.__name__, workers=3) as client:
        pairs = zip(ESTIMATES, provider_agent.CAPABILITIES, strict=True)
        rows = await asyncio.gather(*(use_quota(client, *pair, options) for pair in pairs))
    return list(itertools.chain(*rows))


CASES = {case.__name__: case for case in (fairness, cost, quota)}


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"{', '.join(CASES)} (all)")
    parser.add_argument("--only", choices=STORES, help="one of the stores")
    sizes = {  # each with its default and its least
        "backlog": (100_000, 1000, "fairness: the large tenant's tasks"),
        "tasks": (20_000, 1, "cost: the tasks of each measurement"),
        "groups": (10_000, FEW_GROUPS + 1, f"cost: the groups that are compared with {FEW_GROUPS}"),
        "rounds": (1, 1, "cost: how often each is measured, for the median"),
        "period": (10, 1, "quota: the seconds of the provider's window"),
        "periods": (3, 1, "quota: how many are measured, after the first"),
    }
    for name, (default, _, meaning) in sizes.items():
        parser.add_argument(f"--{name}", type=int, default=default, help=f"{meaning} ({default:,})")
    options = parser.parse_args()
    for name, (_, least, _) in sizes.items():
        if getattr(options, name) < least:
            parser.error(f"--{name} must be at least {least}")
    if options.tasks < 2 * options.groups:
        parser.error("--tasks must be at least twice --groups, so that every group parks a task")
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}; choose from {', '.join(CASES)}")
    return options


def main():
    options, columns = parse_options(), {}
    with tempfile.TemporaryDirectory() as scratch, Broker(Path(scratch)).without_management() as broker:
        for store in [options.only] if options.only else STORES:
            columns[store] = []
            for name in options.cases or CASES:
                start = time.monotonic()
                columns[store] += asyncio.run(CASES[name](partial(fleet, broker, store), options))
                print(f"{store}: {name} took {time.monotonic() - start:.0f} s.", file=sys.stderr)
    print_table(columns)


if __name__ == "__main__":
    main()

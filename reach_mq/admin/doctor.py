"""Names what is wrong with a fabric, and the fix."""

from __future__ import annotations

import asyncio
import re
import time
from collections.abc import AsyncIterator
from itertools import combinations

from reach_mq.admin import doctor_sharing, overview
from reach_mq.admin.findings import Finding, failure, ok, warning
from reach_mq.directory.compatibility import incompatibility
from reach_mq.directory.roster import by_version
from reach_mq.fabric import preflight
from reach_mq.fabric.connection import FabricConnection
from reach_mq.protocol.control import Changed
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable, redact
from reach_mq.protocol.names import CALLBACK, ROUTE
from reach_mq.store import store_for

MAX_SKEW = 2.0
ALARM_PATIENCE = 3
STARTED_BY = {CALLBACK: "Start `reach serve`, which delivers callbacks.", ROUTE: "Start `reach router`."}


def _refusal(check: str, error: ReachError) -> Finding:
    """Our errors give the cause in their first sentence, and then the fix."""
    cause, _, fix = error.message.partition(". ")
    return failure(check, f"{cause.removesuffix('.')}.", fix or "No task can run until that is mended.")


async def examine(fabric: FabricConnection) -> list[Finding]:
    """Raises `Unavailable` if the broker or the store is out of reach."""
    await fabric.connect()
    findings = [finding async for finding in _broker(fabric)]
    # If we cannot publish, no worker can hear a probe either.
    can_ask_workers = findings[-1].level != "error"
    if can_ask_workers:
        findings.append(await _rights(fabric))
    if fabric.has_store and (fault := await _store_fault(fabric)):
        return [*findings, _refusal("store", fault)]  # the other checks need the store
    findings += [finding async for finding in _store(fabric)]
    if can_ask_workers:
        for check in (_instances, _queues, _directed_tasks, _schemas, doctor_sharing.examine):
            findings += [finding async for finding in check(fabric)]
    return findings


async def _broker(fabric: FabricConnection) -> AsyncIterator[Finding]:
    about = fabric.transport.about()
    name = f"{about['product']} {about['version']}"
    version = tuple(map(int, re.findall(r"\d+", about["version"])[:2]))
    if about["product"] == "RabbitMQ" and not (3, 13) <= version <= (4, 3):
        yield warning("broker", f"{name} is not supported.", "Use RabbitMQ 3.13 to 4.3.")
    else:
        yield ok("broker", f"{name} answers.")
    try:
        async with asyncio.timeout(ALARM_PATIENCE):
            for _ in range(2):  # the broker blocks a connection only once it has published
                await fabric.directory.announce(Changed())
        yield ok("alarms", "The broker confirms publishes.")
    except TimeoutError:
        fix = "Free memory or disk on the broker; `rabbitmq-diagnostics alarms` says which."
        yield failure("alarms", "The broker confirms no publishes, as under a memory or disk alarm.", fix)
    except ConfigError as error:
        yield _refusal("rights", error)


async def _rights(fabric: FabricConnection) -> Finding:
    topology = fabric.topology
    kinds = (topology.shared_queue, topology.dead_queue, topology.reply_queue)
    try:
        for like in (topology.rung_queue(0), *(name("reach.doctor") for name in kinds)):
            await preflight.try_queue(fabric, like)
        await preflight.try_exchanges(fabric)
    except ConfigError as error:
        return _refusal("rights", error)
    return ok("rights", "This user may declare, publish and consume all that a task needs.")


async def _store_fault(fabric: FabricConnection) -> ReachError | None:
    """Why a store that answers is of no use to tasks. Raises `Unavailable` if it does not answer."""
    settings = fabric.settings
    try:
        await (await fabric.store()).check()
    except ConfigError as error:
        return error
    except Unavailable as error:
        # Opening a store writes to it, so this one is left unopened. One that is only full can be read.
        store = store_for(settings.store or "", settings.namespace, settings.result_ttl)
        try:
            await store.entries("meta")
        finally:
            await store.close()
        return error
    return None


async def _store(fabric: FabricConnection) -> AsyncIterator[Finding]:
    if not fabric.has_store:
        yield failure("store", "No store is set, so workers cannot start.", "Set REACH_STORE_URL.")
        return
    store = await fabric.store()
    risks = await store.risks()
    for problem, fix in risks:
        yield warning("store", problem, fix)
    if not risks:
        yield ok("store", f"{redact(store.url.partition('?')[0])} takes writes, and keeps its records.")
    if not await store.upgraded():
        message = (
            "The store still admits 0.1.0 processes, so meta, files, durable handlers, groups, budgets "
            "and schedules are refused."
        )
        yield warning("upgrade", message, "Once none is left, run `reach store upgrade`.")
    if abs(skew := await store.now() - time.time()) > MAX_SKEW:
        yield warning("clock", f"The store's clock is {skew:+.1f} s off this machine's.", "Run NTP on both.")


async def _instances(fabric: FabricConnection) -> AsyncIterator[Finding]:
    agents = await overview.agents(fabric)
    heard = list(fabric.directory.heard.values())
    yield ok("workers", f"{len(agents)} live instance(s).")
    stores = {h.heartbeat.store: h.heartbeat.instance for h in heard if h.heartbeat.store}
    if fabric.has_store:
        stores.setdefault((await fabric.store()).id, "this command")
    if len(stores) > 1:
        message = f"These use different stores, so a task can run twice: {', '.join(stores.values())}."
        yield failure(
            "stores", message, "Give all the same REACH_STORE_URL; across machines, a PostgreSQL or a Redis."
        )
    for heartbeat, _, at in heard:
        if heartbeat.sent_at and abs(skew := heartbeat.sent_at.timestamp() - at) > MAX_SKEW:
            message = f"The clock of {heartbeat.instance} is {skew:+.1f} s off this machine's, which shifts deadlines."
            yield warning("clock", message, "Run NTP on both.")
    for agent in agents:
        if not agent.healthy and agent.state != "stopping":
            yield warning("health", f"{agent.id} is not healthy (state: {agent.state}).", "Read its log.")


async def _queues(fabric: FabricConnection) -> AsyncIterator[Finding]:
    queues = await overview.queues(fabric)
    for queue in queues:
        name = queue.capability or ""
        # By the directory, since an instance under a rate reads its queue without being a consumer.
        states = {instance.state for instance in fabric.directory.instances(name)}
        if queue.kind == "dead" and queue.ready:
            yield warning("dead letters", f"{queue.name} holds {queue.ready}.", "See `reach dead list`.")
        elif queue.kind == "shared" and "serving" not in states and (states or not queue.consumers):
            start = STARTED_BY.get(name)
            fix = start or f"Start a worker for `{name}`, or retire it: `reach alias {name} --clear`."
            if states:
                fix = f"Its instances are {', '.join(sorted(states))}. See `reach agents`, `resume` and `weight`."
            waiting = queue.ready + sum(
                lane.ready
                for lane in queues
                if (lane.kind, lane.capability, lane.consumers) == ("lane", name, 0)
            )
            finding = failure if waiting and states != {"paused"} else warning
            yield finding("consumers", f"Nothing serves {queue.name}, and {waiting} task(s) wait.", fix)


async def _directed_tasks(fabric: FabricConnection) -> AsyncIterator[Finding]:
    for name, providers in list(fabric.directory.providers.items()):
        for agent in sorted(providers.awaited_in_vain()):
            message = f"Tasks of `{name}` are directed at `{agent}`, which has no live instance."
            yield warning("queues", message, f"Start `{agent}` until they have ended, or cancel them.")


async def _schemas(fabric: FabricConnection) -> AsyncIterator[Finding]:
    for name, pools in (await fabric.directory.descriptions(list(fabric.directory.providers))).items():
        for one, other in combinations(sorted(pools, key=by_version), 2):
            problem = incompatibility(pools[one], pools[other])
            if one.partition("@")[0] != other.partition("@")[0]:  # neither is an upgrade of the other
                problem = problem or incompatibility(pools[other], pools[one])
            if problem:
                message = f"{one} and {other} offer `{name}` with incompatible schemas: {problem}."
                fix = "Only add optional params and result fields, or use a new capability name."
                yield warning("schemas", message, fix)

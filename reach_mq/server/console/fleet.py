"""The overview, the agents with their versions, and who calls whom."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Annotated, NamedTuple

from fastapi import APIRouter, Form, Request, Response

from reach_mq.admin import controls, overview, slowness, usage
from reach_mq.admin.overview import AgentInfo
from reach_mq.admin.traces import History
from reach_mq.directory.roster import by_version
from reach_mq.history import figures, index
from reach_mq.history.figures import WINDOWS, WindowName
from reach_mq.history.traces import duration
from reach_mq.history.versions import VersionFigures
from reach_mq.server.console import charts, graphs
from reach_mq.server.console.pages import Page, Text, done, fabric_of, history_of, render, saved, visitor_of
from reach_mq.server.console.templating import url

router = APIRouter(route_class=Page)


class Version(NamedTuple):
    figures: VersionFigures
    is_live: bool
    share: float | None  # of the capability's tasks, once a weight is set


async def versions(history: History, window: WindowName) -> list[Version]:
    """Those that are live, and those that have had tasks in the period. A capability's stand together."""
    shares = {(each.capability, each.pool): each.share for each in controls.shares(history.fabric)}
    found = {key: VersionFigures(capability=key[0], pool=key[1], tasks=0) for key in shares}
    found |= {(each.capability, each.pool): each for each in await history.versions(WINDOWS[window])}
    keys = sorted(found, key=lambda key: (key[0], by_version(key[1])))
    return [Version(found[key], key in shares, shares.get(key)) for key in keys]


@router.get("/")
async def front(request: Request, window: WindowName = "15m") -> Response:
    fabric, history = fabric_of(request), history_of(request)
    span, now, read = WINDOWS[window], time.time(), history.index.read
    series = await read(figures.series, span, now)
    backlog = await read(figures.backlog, span, now)
    return render(
        request,
        "overview",
        window=window,
        windows=WINDOWS,
        total=await read(figures.totals, span, now),
        charts=[*(charts.of_tasks(series, span) if history.on else []), charts.backlog(backlog, span)],
        instances=len(fabric.directory.heard),
        offered=fabric.directory.providers,
        paused=await history.entries("paused"),
        troubled=await history.latest_troubles(6),
        notices=await read(index.notices, 6),
    )


@router.post("/console/usual")
async def accept_as_usual(request: Request, name: Text) -> Response:
    pace = await slowness.accept(history_of(request), name)
    said = f"A run of `{name}` now usually takes {duration(pace.median)}."
    visitor_of(request).note_setting(said, name)
    return done(request, "/", f"{said} The alert ends in a moment.")


@router.get("/console/agents")
async def agents(request: Request, window: WindowName = "1h") -> Response:
    fabric, history = fabric_of(request), history_of(request)
    instances: dict[str, list[AgentInfo]] = defaultdict(list)
    for instance in await overview.agents(fabric):
        instances[f"{instance.agent}@{instance.version}"].append(instance)
    store, rows = await fabric.store(), await versions(history, window)
    weights = await store.entries("weights")
    pools: dict[str, list[str]] = defaultdict(list)
    for pool in sorted({*instances, *weights, *(row.figures.pool for row in rows)}, key=by_version):
        pools[pool.partition("@")[0]].append(pool)
    return render(
        request,
        "agents",
        window=window,
        windows=WINDOWS,
        agents=pools,
        instances=dict(instances),
        versions=rows,
        weights=weights,
        paused=await store.entries("paused"),
    )


@router.post("/console/weight")
async def set_weight(
    request: Request, pool: Text, weight: Annotated[float | None, Form()] = None, window: Text = ""
) -> Response:
    shares = await controls.set_weight(fabric_of(request), pool, weight)
    visitor_of(request).note_setting(said := controls.weight_in_words(pool, weight))
    idle = "" if shares else " It has no live instance, so no traffic has moved."
    return done(request, url("agents", window=window), saved(request, said + idle))


@router.get("/console/calls")
async def calls(request: Request) -> Response:
    edges = await usage.calls(history_of(request))
    return render(request, "calls", edges=edges, diagram=graphs.call_map(edges))

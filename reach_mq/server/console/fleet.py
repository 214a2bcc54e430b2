"""The overview, agents, capabilities, and who calls whom."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Annotated, Any, Literal
from urllib.parse import quote, unquote, urlsplit

from fastapi import APIRouter, Form, Request, Response
from pydantic_core import from_json

from reach_mq.admin import controls, overview, usage
from reach_mq.admin.overview import AgentInfo
from reach_mq.client.requests import build_request
from reach_mq.history import figures, index
from reach_mq.history.figures import WINDOWS, Sample, Window
from reach_mq.history.search import Search
from reach_mq.local.broker import UI_PORT, LocalBroker
from reach_mq.protocol.errors import ConfigError, ReachError, did_you_mean
from reach_mq.protocol.messages import Status
from reach_mq.server.config import GatewaySettings
from reach_mq.server.console import charts, diagrams, schemas
from reach_mq.server.console.pages import Page, done, parts, render, url

router = APIRouter(route_class=Page)
WindowName = Literal["15m", "1h", "24h", "7d"]
Text = Annotated[str, Form()]


@router.get("/")
async def front(request: Request, window: WindowName = "15m") -> Response:
    fabric, history, _ = parts(request)
    span, now, read = WINDOWS[window], time.time(), history.index.read
    series = await read(figures.series, span, now)
    backlog = await read(figures.backlog, span, now)
    troubled = [
        task
        for status in (Status.FAILED, Status.TIMEOUT, Status.REJECTED)
        for task in await history.find(Search(status=status, limit=6))
    ]
    return render(
        request,
        "overview",
        window=window,
        windows=WINDOWS,
        total=await read(figures.totals, span, now),
        charts=[*(_task_charts(series, span) if history.on else []), charts.backlog(backlog, span)],
        instances=len(fabric.directory.heard),
        paused=[
            name
            for name, p in fabric.directory.providers.items()
            if any(x.states["paused"] for x in p.pools.values())
        ],
        troubled=sorted(troubled, key=lambda task: task.created_at, reverse=True)[:6],
        notices=await read(index.notices, 6),
    )


@router.get("/console/agents")
async def agents(request: Request) -> Response:
    fabric = parts(request)[0]
    pools: dict[str, list[AgentInfo]] = defaultdict(list)
    for instance in await overview.agents(fabric):
        pools[f"{instance.agent}@{instance.version}"].append(instance)
    store = await fabric.store()
    return render(
        request,
        "agents",
        pools=sorted(pools.items()),
        shares={(share.pool, share.capability): share.share for share in controls.shares(fabric)},
        weights=await store.entries("weights"),
        paused=await store.entries("paused"),
    )


@router.post("/console/weight")
async def set_weight(
    request: Request, pool: Text, weight: Annotated[float | None, Form()] = None
) -> Response:
    await controls.set_weight(parts(request)[0], pool, weight)
    return done(url("agents"), f"The weight of `{pool}` is {'cleared' if weight is None else f'{weight:g}'}.")


@router.post("/console/pause")
async def set_paused(
    request: Request, name: Text, paused: Annotated[bool, Form()], back: Text = ""
) -> Response:
    name = await controls.set_paused(parts(request)[0], name, paused)
    note = (
        f"`{name}` is paused. Running tasks finish, and new ones queue."
        if paused
        else f"`{name}` is resumed."
    )
    return done(url("agents") if back == "agents" else url("capability", name=name), note)


@router.get("/console/capabilities")
async def capabilities(request: Request, window: WindowName = "24h") -> Response:
    fabric, history, _ = parts(request)
    report = await usage.report(history, WINDOWS[window])
    paused = await (await fabric.store()).entries("paused")
    return render(request, "capabilities", window=window, windows=WINDOWS, report=report, paused=paused)


@router.get("/console/capability")
async def capability(request: Request, name: str, window: WindowName = "15m") -> Response:
    return await _capability_page(request, name, window)


@router.post("/console/try")
async def try_capability(request: Request, name: Text, params: Text = "", key: Text = "") -> Response:
    try:
        task = build_request(
            name,
            _parse(params),
            limit=parts(request)[0].settings.max_message_bytes,
            idempotency_key=key.strip() or None,
        )
        await request.app.state.backend.submit(task, reply=False, require_agent=False)
    except ReachError as error:
        return await _capability_page(
            request, name, "15m", 422, params=params, key=key, problem=error.message
        )
    return done(url("task", id=task.task_id), "Submitted.")


@router.get("/console/calls")
async def calls(request: Request) -> Response:
    edges = await usage.calls(parts(request)[1])
    return render(request, "calls", edges=edges, diagram=diagrams.call_map(edges))


async def _capability_page(
    request: Request, name: str, window: str, status: int = 200, **form: str
) -> Response:
    fabric, history, _ = parts(request)
    found = next((each for each in await overview.capabilities(fabric, name) if each.name == name), None)
    if not found:
        hint = did_you_mean(name, await overview.capability_names(fabric))
        raise ReachError("capability_not_found", f"No worker has offered `{name:.120}`.{hint}")
    span = WINDOWS[window]
    series = await history.index.read(figures.series, span, time.time(), name)
    return render(
        request,
        "capability",
        status=status,
        capability=found,
        window=window,
        windows=WINDOWS,
        charts=_task_charts(series, span) if history.on else [],
        fields=schemas.fields,
        graph=diagrams.workflow(found.graph),
        queue_url=_queue_url(request.app.state.settings, fabric.topology.shared_queue(name)),
        form={"params": schemas.example(found), "key": "", "problem": None} | form,
    )


def _task_charts(series: list[Sample], span: Window) -> list[charts.Chart]:
    return [charts.throughput(series, span), charts.latency(series, span)]


def _parse(params: str) -> Any:
    try:
        return from_json(params.removeprefix("\ufeff").strip() or "{}", allow_inf_nan=False)
    except ValueError as error:
        hint = 'Write an object such as {"text": "hello"}, with straight double quotes.'
        raise ConfigError(f"The params are not JSON: {error}. {hint}") from None


def _queue_url(settings: GatewaySettings, queue: str) -> str:
    broker = urlsplit(settings.urls[0])
    local = LocalBroker(settings.home).status()
    host = f"[{broker.hostname}]" if ":" in (broker.hostname or "") else broker.hostname
    guess = local.ui_url if local and local.port == (broker.port or 5672) else f"http://{host}:{UI_PORT}"
    vhost = quote(unquote(broker.path[1:]) or "/", safe="")
    return f"{(settings.broker_ui_url or guess).rstrip('/')}/#/queues/{vhost}/{queue}"

"""The capabilities, one capability, and the forms that pause it and try it."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import quote, unquote, urlsplit

from fastapi import APIRouter, Form, Request, Response

from reach_mq.admin import controls, overview, usage
from reach_mq.client.requests import build_request
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history import figures
from reach_mq.history.figures import WINDOWS, WindowName
from reach_mq.local.broker import UI_PORT, LocalBroker
from reach_mq.protocol.errors import ConfigError, ReachError
from reach_mq.protocol.given_schema import GivenSchema
from reach_mq.protocol.names import digest
from reach_mq.server.config import GatewaySettings
from reach_mq.server.console import charts, fleet, forms, graphs, schemas
from reach_mq.server.console.pages import (
    Page,
    Text,
    done,
    fabric_of,
    history_of,
    own_page,
    render,
    saved,
    visitor_of,
)
from reach_mq.server.console.templating import url

router = APIRouter(route_class=Page)


@router.get("/console/capabilities")
async def capabilities(request: Request, window: WindowName = "24h") -> Response:
    fabric, history = fabric_of(request), history_of(request)
    report = await usage.report(history, WINDOWS[window])
    paused = await (await fabric.store()).entries("paused")
    return render(request, "capabilities", window=window, windows=WINDOWS, report=report, paused=paused)


@router.get("/console/capability")
async def capability(request: Request, name: str, window: WindowName = "15m") -> Response:
    fabric, history = fabric_of(request), history_of(request)
    found, span = await overview.capability(fabric, name), WINDOWS[window]
    series = await history.index.read(figures.series, span, time.time(), name)
    return render(
        request,
        "capability",
        capability=found,
        paused=name in await (await fabric.store()).entries("paused"),
        window=window,
        windows=WINDOWS,
        charts=charts.of_tasks(series, span) if history.on else [],
        versions=[each for each in await fleet.versions(history, window) if each.figures.capability == name],
        fields=schemas.fields,
        graph=graphs.workflow(found.graph),
        queue_url=_queue_url(request.app.state.settings, fabric.topology.shared_queue(name)),
        example=schemas.example(found),
    )


@router.post("/console/pause")
async def set_paused(
    request: Request, name: Text, paused: Annotated[bool, Form()], back: Text = ""
) -> Response:
    name = await controls.set_paused(fabric_of(request), name, paused)
    visitor_of(request).note_setting(said := controls.pause_in_words(name, paused), name)
    said += " Running tasks finish, and new ones queue." if paused else ""
    return done(request, own_page(back, url("capability", name=name)), saved(request, said))


@router.post("/console/try")
async def try_capability(
    request: Request, name: Text, params: Text = "", key: Text = "", meta: Text = "", once: Text = ""
) -> Response:
    """`once` comes with the form, so that the same form sent twice is one task."""
    fabric, visitor = fabric_of(request), visitor_of(request)
    data, key = forms.json_in(params, "The params are", blank={}), key.strip()
    carried = forms.json_in(meta, "The meta is", blank={})
    task = build_request(
        name,
        data,
        limit=fabric.settings.max_message_bytes,
        idempotency_key=key or None,
        task_id=digest(once, name, data, key, carried) if once else None,
        meta=carried,
    )
    controls.require_broker(fabric)
    await _check_params(fabric, name, task.params)
    await visitor.admit(task)
    is_repeat = await (await fabric.store()).record(task.task_id)
    await visitor.backend.submit(task, reply=False, require_agent=False)
    if is_repeat:
        return done(
            request, url("task", id=task.task_id), "Submitted. The form came twice, and this is its one task."
        )
    await visitor.note("submitted", [task.task_id])
    return done(request, url("task", id=task.task_id), "Submitted.")


async def _check_params(fabric: FabricConnection, name: str, params: dict[str, Any]) -> None:
    """A typo must not become a dead letter. One live version that takes the params is enough."""
    known = await overview.capability(fabric, name)
    live = (await fabric.directory.descriptions([name]))[name].values()
    with suppress(ConfigError):  # an agent's schema that is none leaves the verdict to that agent
        given = [known.input_schema, *(each.input_schema for each in live)]
        problems = [GivenSchema(schema, "input_schema").problem(params) for schema in given]
        if all(problems):
            raise ReachError(
                "invalid_params", f"Nothing was sent, because the params do not fit: {problems[0]}"
            )


def _queue_url(settings: GatewaySettings, queue: str) -> str:
    broker = urlsplit(settings.urls[0])
    local = LocalBroker(settings.home).status()
    host = f"[{broker.hostname}]" if ":" in (broker.hostname or "") else broker.hostname
    guess = local.ui_url if local and local.port == (broker.port or 5672) else f"http://{host}:{UI_PORT}"
    vhost = quote(unquote(broker.path[1:]) or "/", safe="")
    return f"{(settings.broker_ui_url or guess).rstrip('/')}/#/queues/{vhost}/{queue}"

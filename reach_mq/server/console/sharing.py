"""Schedules, groups and budgets."""

from __future__ import annotations

import time
from typing import Annotated, Literal

from fastapi import APIRouter, Form, Request, Response

from reach_mq.admin import accounts, controls, lines, overview, schedules
from reach_mq.admin.accounts import Account
from reach_mq.admin.traces import History
from reach_mq.history import usage
from reach_mq.history.figures import WINDOWS, WindowName
from reach_mq.protocol.names import digest
from reach_mq.server.console.pages import Page, Text, done, fabric_of, history_of, render, visitor_of
from reach_mq.server.console.templating import url

router = APIRouter(route_class=Page)
ACCOUNTS_SHOWN = 200


@router.get("/console/schedules")
async def list_schedules(request: Request) -> Response:
    fabric = fabric_of(request)
    # Before its upgrade a store can have none, and that is no error.
    found = await schedules.listed(fabric) if await (await fabric.store()).upgraded() else []
    return render(request, "schedules", schedules=found)


@router.post("/console/schedule")
async def change_schedule(
    request: Request,
    name: Text,
    action: Annotated[Literal["run", "pause", "resume"], Form()],
    once: Text = "",
) -> Response:
    fabric, visitor = fabric_of(request), visitor_of(request)
    if action == "run":
        controls.require_broker(fabric)
        started = await schedules.run(fabric, name, digest(once, name) if once else None)
        await visitor.note("submitted", [started.task_id])
        return done(request, url("task", id=started.task_id), f"The schedule `{name}` has made this task.")
    info = await schedules.set_paused(fabric, name, action == "pause")
    visitor.note_setting(
        said := f"The schedule {controls.pause_in_words(name, info.paused)}", info.capability
    )
    idle = "" if info.live or info.paused else " It will not fire until a live worker declares it."
    return done(request, url("schedules"), said + idle)


@router.get("/console/sharing")
async def sharing(request: Request, by: str = "tenant", window: WindowName = "24h") -> Response:
    fabric, history = fabric_of(request), history_of(request)
    store, by = await fabric.store(), by.strip().removeprefix("meta.") or "tenant"
    waiting = {
        name: counts for name in fabric.directory.providers if (counts := overview.on_budget(fabric, name))
    }
    spent = await _spent(history, by, window) if await store.upgraded() else []
    return render(
        request,
        "sharing",
        window=window,
        windows=WINDOWS,
        by=by,
        is_from_history=by not in ("tenant", "capability"),
        grouped=await lines.grouped(store),
        budgets=await lines.budget_states(store),
        waiting=waiting,
        on_budgets=await lines.on_budgets(store) if waiting else [],
        accounts=sorted(spent, key=lambda each: -sum(each.amounts.values()))[:ACCOUNTS_SHOWN],
        account_count=len(spent),
    )


async def _spent(history: History, by: str, window: WindowName) -> list[Account]:
    """The store's accounts know tenants and capabilities. Any other key of meta is only in history."""
    seconds = WINDOWS[window].width * WINDOWS[window].slots
    if by in ("tenant", "capability"):
        report = await accounts.report(
            history.fabric, "tenant" if by == "tenant" else "capability", str(seconds)
        )
        return report.accounts
    found = await history.index.read(usage.by_meta, by, time.time() - seconds)
    return [
        Account(name=value, budget=budget, amounts=amounts)
        for value, spent in found.items()
        for budget, amounts in spent.items()
    ]

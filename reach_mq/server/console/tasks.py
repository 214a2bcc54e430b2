"""The search for tasks, one task, and one trace."""

from __future__ import annotations

from typing import Literal

from fastapi import APIRouter, Request, Response

from reach_mq.admin import journals
from reach_mq.admin.traces import History
from reach_mq.client.signals import open_waits
from reach_mq.history.search import Search
from reach_mq.history.traces import TracedTask
from reach_mq.protocol.messages import Status
from reach_mq.protocol.names import replay_id
from reach_mq.server.console import diagrams
from reach_mq.server.console.pages import Page, parts, render, url

router = APIRouter(route_class=Page)
PAGE = 50
DRAWN = 150  # tasks in a diagram
GRAPHS = 3
STEPS = 200  # rows on a task's page


@router.get("/console/tasks")
async def search(
    request: Request,
    q: str = "",
    status: Status | Literal[""] = "",
    capability: str = "",
    before: float | None = None,
    before_id: str = "",
) -> Response:
    fabric, history, watch = parts(request)
    wanted = Search(q.strip(), status or None, capability, (before, before_id) if before else None, PAGE)
    found, last = await history.page(wanted)
    filters = {"q": wanted.text, "status": status, "capability": capability}
    names = {capability, *fabric.directory.providers, *(queue.capability or "" for queue in watch.queues)}
    return render(
        request,
        "tasks",
        tasks=found,
        filters=filters,
        statuses=list(Status),
        capabilities=sorted(names - {""}),
        older=last and url("tasks", **filters, before=last[0], before_id=last[1]),
    )


@router.get("/console/task")
async def task(request: Request, id: str) -> Response:
    fabric, history, _ = parts(request)
    found, moments, record = await history.task(id)
    again, store = replay_id(id), await fabric.store()
    waits = await open_waits(store, record) if record else []
    return render(
        request,
        "task",
        task=found,
        moments=moments,
        record=record,
        waits=[(wait, journals.answering_command(wait)) for wait in waits],
        journal=await journals.read(store, record) if record else journals.JournalInfo(),
        most=STEPS,
        replay=(await history.records([again])).get(again) if record and record.dead else None,
        graph=await _run_graph(history, found),
    )


@router.get("/console/trace")
async def trace(request: Request, id: str) -> Response:
    history = parts(request)[1]
    found = await history.trace(id, DRAWN, patient=False)
    graphs = await history.graphs({task.capability for task in found.tasks})
    runs = [task for task in found.tasks if task.capability in graphs][:GRAPHS]
    return render(
        request,
        "trace",
        trace=found,
        chosen=id,
        sequence=diagrams.sequence(found.tasks),
        waterfall=diagrams.waterfall(found.tasks),
        graphs=[(run, graph) for run in runs if (graph := await _run_graph(history, run))],
    )


async def _run_graph(history: History, run: TracedTask) -> diagrams.Graph | None:
    graph = (await history.graphs({run.capability})).get(run.capability)
    if not graph or run.replayed or not history.on:  # only events say which step a child was
        return None
    return diagrams.workflow(graph, run.status, await history.steps(run), run.timeline)

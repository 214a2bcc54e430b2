"""The search for tasks, one task and one trace, and the forms that cancel and settle a task."""

from __future__ import annotations

from typing import Annotated, Any, Literal, NamedTuple

from fastapi import APIRouter, Form, Request, Response

from reach_mq.admin import controls, journals, settling
from reach_mq.admin.traces import History
from reach_mq.client.signals import open_waits
from reach_mq.fabric.connection import FabricConnection
from reach_mq.history import index
from reach_mq.history.search import Search
from reach_mq.history.traces import TracedTask
from reach_mq.protocol.errors import ConfigError, ReachError
from reach_mq.protocol.given_schema import GivenSchema
from reach_mq.protocol.messages import Status
from reach_mq.protocol.names import digest, replay_id
from reach_mq.server.console import forms, graphs, outcomes, sequence, timeline
from reach_mq.server.console.pages import (
    Page,
    Text,
    done,
    fabric_of,
    history_of,
    render,
    visitor_of,
    watch_of,
)
from reach_mq.server.console.templating import url
from reach_mq.store import progress
from reach_mq.store.base import Store
from reach_mq.store.endings import is_unsure
from reach_mq.store.records import Record
from reach_mq.store.settling import is_unknown, source_of_doubt

router = APIRouter(route_class=Page)
PAGE = 50
DRAWN = 150  # tasks in a diagram
GRAPHS = 3
STEPS = 200  # rows on a task's page


class DrawnRun(NamedTuple):
    run: TracedTask
    graph: graphs.Graph
    is_outdated: bool  # the workflow has changed since it started


@router.get("/console/tasks")
async def search(
    request: Request,
    q: str = "",
    status: Status | Literal[""] = "",
    capability: str = "",
    before: float | None = None,
    before_id: str = "",
) -> Response:
    fabric, history, watch = fabric_of(request), history_of(request), watch_of(request)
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
    fabric, history = fabric_of(request), history_of(request)
    found, moments, record = await history.task(id)
    store = await fabric.store()
    journal = await journals.read(store, record) if record else journals.JournalInfo()
    undos = (journal.undos or [])[:STEPS]
    related = await history.records([replay_id(id), *(undo.task_id for undo in undos if undo.task_id)])
    notes = await progress.read(store, id) if record else []
    return render(
        request,
        "task",
        task=found,
        timeline=timeline.entries(found, moments, notes, undos, related),
        record=record,
        waits=await open_waits(store, record) if record else [],
        inputs=forms.inputs,
        command=journals.answering_command,
        journal=journal,
        most=STEPS,
        replay=related.get(replay_id(id)),
        doubt=await _doubt(store, record) if record else None,
        is_risky=record
        and (is_unsure(record) or (record.status is Status.RUNNING and not record.repeatable)),
        drawn=await _drawn(history, found, await history.graphs({found.capability})),
    )


async def _doubt(store: Store, record: Record) -> Record | None:
    """The task whose outcome a person must settle: this one, or an earlier one with its key."""
    source = (
        await store.change(source_of_doubt, record) if is_unknown(record) and not record.settled else None
    )
    return source if source and source.doubt else None


@router.post("/console/cancel")
async def cancel(request: Request, id: Text) -> Response:
    before, after = await visitor_of(request).cancel(id)
    if before.reply or not after.cancelled:
        note = f"Nothing was changed: the task had already ended as {after.status}."
    elif is_unknown(after):
        note = "It was stopped, but may have had its effect. Find out, and then settle it below."
    else:
        note = "Cancelled." + (" Its handler is told to stop." if after.owner else "")
        note += " Its undos run next." if after.journal and after.journal.undoing else ""
    return done(request, url("task", id=id), note)


@router.post("/console/settle")
async def settle(
    request: Request, id: Text, happened: Annotated[bool, Form()], result: Text = "", step: Text = ""
) -> Response:
    fabric = fabric_of(request)
    controls.require_broker(fabric)
    value = await _result_in(fabric, id, result, step) if happened else None
    settled = await settling.settle(fabric, id, happened=happened, result=value, step=step or None)
    await visitor_of(request).note("settled", [id])
    note = f"Settled: it {'had' if happened else 'did not have'} its effect."
    if settled.new_task_id:
        return done(request, url("task", id=settled.new_task_id), f"{note} It goes on as this task.")
    if settled.still_unknown:
        note += f" Still unknown: {', '.join(settled.still_unknown)}."
    elif settled.undoing:
        note += " It does not go on, and its undos run."
    elif not settled.durable:
        note += f" A task with its key now gets {'this result' if happened else '`settled_failed`'}."
    return done(request, url("task", id=id), note)


async def _result_in(fabric: FabricConnection, task_id: str, text: str, step: str) -> Any:
    """Settling is final, so a slip is refused where it can be told. A step's type is known only to its handler."""
    if not text.strip():
        raise ConfigError("Give the result that it had, or `null` if it has none.")
    result, store = forms.json_in(text, "The result is", blank=None), await fabric.store()
    if not step and (record := await store.record(task_id)) and not record.origin:
        schema = (await store.entries("capabilities")).get(record.capability, {}).get("output_schema")
        if schema and (problem := GivenSchema(schema, "output_schema").problem(result)):
            raise ReachError("invalid_params", f"That is no result of `{record.capability}`: {problem}.")
    return result


@router.get("/console/trace")
async def trace(request: Request, id: str) -> Response:
    history = history_of(request)
    found = await history.trace(id, DRAWN, patient=False)
    summary = outcomes.summarise(found.tasks, id)
    workflows = await history.graphs({task.capability for task in found.tasks})
    runs = [task for task in found.tasks if task.capability in workflows]
    runs.sort(key=lambda run: run.task_id in summary.replays)
    return render(
        request,
        "trace",
        trace=found,
        chosen=id,
        summary=summary,
        sequence=sequence.draw(found.tasks, summary.replayed),
        waterfall=sequence.waterfall(found.tasks),
        runs=[drawn for run in runs[:GRAPHS] if (drawn := await _drawn(history, run, workflows))],
    )


async def _drawn(history: History, run: TracedTask, workflows: dict[str, dict[str, Any]]) -> DrawnRun | None:
    graph = workflows.get(run.capability)
    if not graph or run.replayed or not history.on:  # only events say which step a child was
        return None
    stopped_by = (run.error.details or {}).get("node") if run.error and run.status.ended else None
    drawing = graphs.workflow(graph, run.status, await history.steps(run), run.timeline, stopped_by)
    story = (await history.index.read(index.stories, [run.task_id])).get(run.task_id)
    ran_on = {moment.graph for moment in story.moments if moment.graph} if story else set()
    return DrawnRun(run, drawing, bool(ran_on - {digest(graph)})) if drawing else None

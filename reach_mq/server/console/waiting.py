"""The open questions, and their answers."""

from __future__ import annotations

from fastapi import APIRouter, Request, Response

from reach_mq.admin import journals, waits
from reach_mq.client.signals import TOO_LATE
from reach_mq.protocol.errors import ReachError
from reach_mq.server.console import forms
from reach_mq.server.console.pages import Page, Text, done, fabric_of, own_page, render, saved, visitor_of
from reach_mq.server.console.templating import url

router = APIRouter(route_class=Page)
PAGE = 25


@router.get("/console/waiting")
async def waiting(request: Request, capability: str = "", start: int = 0) -> Response:
    store, start = await fabric_of(request).store(), min(max(start, 0), 10_000)
    found = await waits.oldest(store, start + PAGE + 1, lambda each: capability in ("", each.capability))
    return render(
        request,
        "waiting",
        waits=found[start : start + PAGE],
        capability=capability,
        capabilities=sorted({*(each.record.capability for each in found), capability} - {""}),
        earlier=start and url("waiting", capability=capability, start=max(start - PAGE, 0) or None),
        later=len(found) > start + PAGE and url("waiting", capability=capability, start=start + PAGE),
        inputs=forms.inputs,
        command=journals.answering_command,
    )


@router.post("/console/answer")
async def answer(request: Request, task: Text, name: Text, back: Text = "") -> Response:
    data = forms.data_in((await request.form()).multi_items())
    try:
        _, is_new = await visitor_of(request).signal(task, name, data)
    except ReachError as error:
        if error.code in TOO_LATE:
            raise ReachError(
                error.code, f"Your answer came too late, and was not taken. {error.message}"
            ) from None
        raise
    note = (
        saved(request, f"`{name}` is answered, for the task {task}.")
        if is_new
        else f"`{name}` had been answered already, in the same way."
    )
    return done(request, own_page(back, url("waiting")), note)

"""What a message does: it starts a task, or answers a wait."""

from __future__ import annotations

from contextlib import suppress

from a2a import types
from google.protobuf.json_format import MessageToDict

from reach_mq.client.requests import build_request
from reach_mq.client.signals import open_waits, wait_key
from reach_mq.directory.views import Capability
from reach_mq.protocol import spaces
from reach_mq.protocol.a2a_parts import text_in
from reach_mq.protocol.errors import ReachError, did_you_mean
from reach_mq.protocol.messages import Route, Status, TaskError, Wait
from reach_mq.protocol.names import ROUTE, digest
from reach_mq.server.a2a.reading import answer_in, params_in
from reach_mq.server.a2a.visit import CONTEXT, Visit, context_of
from reach_mq.store import signals
from reach_mq.store.records import Record

ROUTING_TIMEOUT = 30


async def deliver(visit: Visit, sent: types.SendMessageRequest) -> str:
    """Gives the task's id. A message that is sent again, to any gateway, does nothing twice."""
    token = visit.visitor.token
    metadata = MessageToDict(sent.metadata) | MessageToDict(sent.message.metadata)
    # Some clients number their messages from 1, so the id alone does not tell two apart.
    fingerprint = digest("a2a", token and token.name, MessageToDict(sent.message), metadata)
    if sent.message.task_id:
        return await _answer(visit, sent.message, metadata.get("wait"), fingerprint)
    return await _start(visit, sent.message, metadata.get("skill"), fingerprint)


async def _start(visit: Visit, message: types.Message, skill: object, fingerprint: str) -> str:
    task_id, capability = spaces.within(visit.visitor.space, fingerprint), None
    with suppress(ReachError):
        record = await visit.record(task_id)
        # One that is still queued may never have reached the broker, so it is sent again if that can be done.
        if record.status is not Status.QUEUED or not (
            capability := (await visit.skills()).get(record.capability)
        ):
            return task_id
    capability = capability or await _choose(visit, message, skill)
    request = build_request(
        capability.name,
        params_in(message.parts, capability.input_schema, capability.text_param),
        limit=visit.fabric.settings.max_message_bytes,
        task_id=fingerprint,
        meta={CONTEXT: message.context_id or digest("context", fingerprint)},
        updates=True,  # so that any gateway can stream them
    )
    await visit.visitor.admit(request)
    try:
        await visit.backend.submit(request, reply=False, require_agent=False)
    except TaskError as error:
        if error.code != "idempotency_conflict":  # another gateway has just chosen another skill for it
            raise
    await visit.visitor.note_submission(request.task_id)
    return request.task_id


async def _choose(visit: Visit, message: types.Message, named: object) -> Capability:
    skills = await visit.skills()
    if named is not None:
        if skill := skills.get(name := str(named)):
            return skill
        if not visit.visitor.sees(name):
            raise ReachError(
                "forbidden", f"Your token may not call `{name:.120}`.{did_you_mean(name, skills)}"
            )
        hint = did_you_mean(name, skills) or " The card lists those that are exposed and live."
        raise ReachError("capability_not_found", f"No skill `{name:.120}`.{hint}")
    if len(skills) == 1:
        return next(iter(skills.values()))
    if skill := skills.get(await _route(visit, text_in(message.parts), list(skills)) or ""):
        return skill
    advice = f"Name one as `skill` in the message's metadata: {', '.join(skills) or 'none is live':.1000}."
    raise ReachError("no_route", f"No skill was chosen for this message. {advice}")


async def _route(visit: Visit, text: str, among: list[str]) -> str | None:
    if not (text and among and visit.visitor.sees(ROUTE) and visit.fabric.directory.instances(ROUTE)):
        return None
    limit = visit.fabric.settings.max_message_bytes
    request = build_request(ROUTE, {"text": text}, limit=limit, timeout=ROUTING_TIMEOUT)
    await visit.visitor.admit(request)
    request.params["among"] = among
    routes = (await visit.backend.call(request, require_agent=True)).unwrap(list[Route])
    return routes[0].capability if routes else None


async def _answer(visit: Visit, message: types.Message, named: object, fingerprint: str) -> str:
    record, store = await visit.record(message.task_id), await visit.fabric.store()
    if message.context_id not in ("", context_of(record)):
        raise ReachError("invalid_params", "The task has another `contextId`. Send its own, or none.")
    waits = [] if record.reply else await open_waits(store, record)
    # Were it sent again after the task has moved on, "yes" would answer the next question too.
    # So the message is tied to its wait first, in the task's own journal.
    meant = await store.change(signals.tied_to, record.task_id, fingerprint)
    if meant is None:
        if record.reply:
            raise ReachError(
                "task_ended", f"The task has ended as {record.status}. Send a message without `taskId`."
            )
        wait = await _wait_for(visit, record, waits, named)
        meant = await store.change(signals.tie, record.task_id, fingerprint, wait_key(wait), durable=True)
    for wait in waits:
        if wait_key(wait) == meant:
            await visit.visitor.signal(wait.task_id, wait.name, answer_in(message.parts, wait.schema))
    return record.task_id


async def _wait_for(visit: Visit, record: Record, waits: list[Wait], named: object) -> Wait:
    if named is not None:
        waits = [wait for wait in waits if named in (wait.name, wait_key(wait))]
    if not waits:
        what = "for input" if named is None else f"for `{named!s:.200}`"
        raise ReachError("not_waiting", f"The task is not waiting {what}. Get it, to see where it stands.")
    if not (granted := await visit.visitor.may_answer(waits)):
        message = (
            f"Your token may not send the signal `{waits[0].name}` to this task. That needs a --signal grant."
        )
        raise ReachError("forbidden", message, task_id=record.task_id)
    if len(granted) > 1:
        choices = ", ".join(f"{wait.name} ({wait_key(wait)})" for wait in granted[:10])
        raise ReachError("invalid_params", f"Name the wait, or its id, as `wait` in the metadata: {choices}.")
    return granted[0]

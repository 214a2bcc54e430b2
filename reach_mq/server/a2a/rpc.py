"""A2A's methods over JSON-RPC. The SDK reads and writes the protocol, and none of its task stores is used."""

from __future__ import annotations

import json
from collections.abc import AsyncGenerator, Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from a2a import types
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers.request_handler import RequestHandler, validate_request_params
from a2a.server.routes.jsonrpc_dispatcher import JsonRpcDispatcher
from a2a.utils import errors
from a2a.utils.task import validate_history_length
from fastapi import Request, Response

from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.log import get_logger
from reach_mq.protocol.messages import Status
from reach_mq.server import roles
from reach_mq.server.a2a import listing, sending
from reach_mq.server.a2a.viewing import Event, View
from reach_mq.server.a2a.visit import Visit
from reach_mq.server.api.common import parse_json
from reach_mq.server.errors import status_of

log = get_logger("reach_mq.gateway")

NO_PUSH = "This agent sends no push notifications. Subscribe to the task, or get it."
_ERRORS: dict[str, type[errors.A2AError]] = {
    "task_not_found": errors.TaskNotFoundError,
    "unsupported_media_type": errors.ContentTypeNotSupportedError,
    **dict.fromkeys(
        ("task_ended", "not_waiting", "already_answered", "wait_timeout", "upgrade_needed"),
        errors.UnsupportedOperationError,
    ),
}


async def serve(request: Request) -> Response:
    methods = _Methods(Visit(request))
    response: Response = await JsonRpcDispatcher(methods).handle_requests(
        _Strict(request.scope, request.receive)
    )
    if methods.refusal:
        raise methods.refusal
    return response


class _Strict(Request):
    async def json(self) -> Any:
        try:
            return parse_json(await self.body(), "application/json")
        except ReachError as error:
            raise json.JSONDecodeError(error.message, "", 0) from None


class _Methods(RequestHandler):
    """For one request."""

    def __init__(self, visit: Visit) -> None:
        self._visit = visit
        #: A2A has no error of its own for what a token may not do, or for an outage. These get REST's answer.
        self.refusal: ReachError | None = None

    @contextmanager
    def _serving(self, context: ServerCallContext) -> Iterator[None]:
        try:
            roles.require(self._visit.visitor, f"A2A {context.state['method']}")
            yield
        except errors.A2AError:
            raise
        except ReachError as error:
            kind = _ERRORS.get(error.code, errors.InvalidParamsError)
            if status_of(error) in (403, 503):
                self.refusal, kind = error, errors.InternalError
            raise kind(error.message, {"code": error.code}) from None
        except Exception:
            log.exception("an A2A request failed")  # the SDK would send the exception's text to the caller
            raise errors.InternalError("The gateway failed. Its log has the cause.") from None

    async def _view(self, task_id: str) -> View:
        return await View.of(self._visit, await self._visit.record(task_id))

    async def _deliver(self, params: types.SendMessageRequest) -> View:
        validate_history_length(params.configuration)
        if params.configuration.HasField("task_push_notification_config"):
            raise errors.PushNotificationNotSupportedError(NO_PUSH)
        return await self._view(await sending.deliver(self._visit, params))

    @validate_request_params
    async def on_message_send(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> types.Task:
        with self._serving(context):
            view = await self._deliver(params)
            if not params.configuration.return_immediately:
                await view.wait_for_end_or_input()
            return await view.task()

    @validate_request_params
    async def on_message_send_stream(
        self, params: types.SendMessageRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with self._serving(context):
            async for event in (await self._deliver(params)).events(until_input=True):
                yield event

    @validate_request_params
    async def on_subscribe_to_task(
        self, params: types.SubscribeToTaskRequest, context: ServerCallContext
    ) -> AsyncGenerator[Event]:
        with self._serving(context):
            if (view := await self._view(params.id)).has_ended:
                raise ReachError(
                    "task_ended", "The task has ended, so nothing more will happen. Get it instead."
                )
            async for event in view.events(until_input=False):
                yield event

    @validate_request_params
    async def on_get_task(self, params: types.GetTaskRequest, context: ServerCallContext) -> types.Task:
        with self._serving(context):
            validate_history_length(params)
            return await (await self._view(params.id)).task()

    @validate_request_params
    async def on_list_tasks(
        self, params: types.ListTasksRequest, context: ServerCallContext
    ) -> types.ListTasksResponse:
        with self._serving(context):
            validate_history_length(params)
            return await listing.list_tasks(self._visit, params)

    @validate_request_params
    async def on_cancel_task(self, params: types.CancelTaskRequest, context: ServerCallContext) -> types.Task:
        with self._serving(context):
            before, after = await self._visit.visitor.cancel((await self._visit.record(params.id)).task_id)
            if before.reply or after.status is not Status.CANCELLED:
                raise errors.TaskNotCancelableError(f"The task has ended as {after.status}.")
            return await View(self._visit, after).task()

    async def _no_push(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.PushNotificationNotSupportedError(NO_PUSH)

    on_create_task_push_notification_config = on_get_task_push_notification_config = _no_push
    on_list_task_push_notification_configs = on_delete_task_push_notification_config = _no_push

    async def on_get_extended_agent_card(self, params: object, context: ServerCallContext) -> NoReturn:
        raise errors.UnsupportedOperationError(
            "The card at the well-known address has all that your token may use."
        )

"""A client's work when it speaks to a gateway.

A task's id is made here, so a request can be repeated, at any gateway, and still be one task.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any
from urllib.parse import quote

import httpx
from pydantic import ValidationError
from pydantic_core import to_json

from reach_mq.background import retry_while_unavailable
from reach_mq.client.backend import CONFIRM_TIMEOUT, unconfirmed
from reach_mq.client.requests import attach_files, signal_data
from reach_mq.client.rest import Problem, Submission
from reach_mq.directory.views import Capability
from reach_mq.files.storage import Storage
from reach_mq.history import spans
from reach_mq.history.trace_context import TraceContext
from reach_mq.protocol.aliases import reader_for
from reach_mq.protocol.errors import ConfigError, ReachError, Unavailable
from reach_mq.protocol.messages import (
    Reply,
    Request,
    Status,
    TaskError,
    Update,
    Wait,
    error_reply,
    rejection,
    with_storage,
)
from reach_mq.settings import Settings

LONG_POLL = 20  # seconds; shorter than the idle timeout of common proxies
LOOKUP_TIMEOUT = 0.2  # how long past its deadline a call may ask where the task stood


class Addresses:
    """One or several gateways of one fabric. When one fails, the next is asked."""

    def __init__(self, settings: Settings) -> None:
        self.urls = [url.rstrip("/") for url in settings.urls]
        token = settings.api_token.get_secret_value().strip() if settings.api_token else None
        self.headers = {b"Authorization": f"Bearer {token}".encode()} if token else {}

    @contextmanager
    def first(self) -> Iterator[str]:
        url = self.urls[0]
        try:
            yield url
        except (httpx.TransportError, Unavailable) as error:
            if self.urls[0] == url:
                self.urls.append(self.urls.pop(0))
            raise Unavailable(
                f"Cannot use the gateway at {url} ({str(error) or type(error).__name__}). "
                "Check REACH_URL, or start one: `reach serve`."
            ) from None


class _Gateways:
    def __init__(self, settings: Settings) -> None:
        self._addresses = Addresses(settings)
        self.storage = Storage(settings)
        #: Until one has answered, a failure is reported at once. Later outages are waited out.
        self.reached = False
        self._http = httpx.AsyncClient(
            headers=self._addresses.headers,
            timeout=httpx.Timeout(LONG_POLL + 2 * CONFIRM_TIMEOUT, connect=5),
            limits=httpx.Limits(max_keepalive_connections=128),  # and no other limit: each wait holds one
        )

    async def close(self) -> None:
        await self._http.aclose()

    async def open(self) -> None:
        if not self.reached:
            await self.ask("GET", "/v1")

    async def ask(self, method: str, path: str, **options: Any) -> httpx.Response:
        for _ in self._addresses.urls[1:]:
            with suppress(Unavailable):
                return await self._ask_first(method, path, options)
        return await self._ask_first(method, path, options)

    async def events(self, path: str, after: int) -> AsyncGenerator[tuple[str, bytes]]:
        """The name and data of each server-sent event, of the one-line kind that a gateway writes."""
        with self._addresses.first() as url:
            async with self._http.stream(
                "GET", url + path, headers={"Last-Event-ID": str(after)}
            ) as response:
                if not response.is_success:
                    await response.aread()
                    raise error_in(response)
                name, rest = "", bytearray()
                # Not `aiter_lines`, which also splits at U+2028 within a chunk's text.
                async for piece in response.aiter_bytes():
                    rest += piece
                    if b"\n" in piece:
                        *lines, rest = rest.split(b"\n")
                        for line in lines:
                            if line.startswith(b"event: "):
                                name = line[7:].decode()
                            elif line.startswith(b"data: "):
                                yield name, bytes(line[6:])

    async def _ask_first(self, method: str, path: str, options: dict[str, Any]) -> httpx.Response:
        with self._addresses.first() as url:
            response = await self._http.request(method, url + path, **options)
            if not response.is_success or response.headers.get("Content-Type") != "application/json":
                raise error_in(response)
            self.reached = True
            return response


def error_in(response: httpx.Response) -> ReachError:
    status = response.status_code
    try:
        problem = Problem.model_validate_json(response.content)
    except ValidationError:  # a proxy's page, or some other server's
        if status == 413:
            return ReachError("too_large", "A proxy before the gateway refuses a body of this size.")
        if response.is_server_error or status == 429:
            return Unavailable(f"It answered {status} {response.reason_phrase}")
        return ConfigError(f"{response.url} answered {status}, and not as a gateway does. Check REACH_URL.")
    code, message = problem.error.code, problem.error.message
    if problem.reply:
        return TaskError(problem.reply)
    if response.is_server_error:
        return Unavailable(message)
    if code in ("unauthorized", "forbidden", "invalid_config", "not_found"):
        return ConfigError(message, code)
    return ReachError(code, message, task_id=problem.task_id)


class GatewayTracker:
    def __init__(self, gateways: _Gateways, task_id: str) -> None:
        self._gateways, self._id = gateways, task_id
        self._path = f"/v1/tasks/{_segment(task_id)}"
        self._reply: Reply | None = None

    async def info(self) -> dict[str, Any]:
        info: dict[str, Any] = (await self._gateways.ask("GET", self._path)).json()
        return info

    async def status(self) -> Status:
        return self._reply.status if self._reply else Status((await self.info())["status"])

    async def cancel(self) -> Status:
        return Status((await self._gateways.ask("DELETE", self._path)).json()["status"])

    async def signal(self, name: str, data: Any) -> None:
        body = to_json({"data": await signal_data(data, self._gateways.storage)})
        path, headers = f"{self._path}/signals/{_segment(name)}", {"Content-Type": "application/json"}
        await self._gateways.ask("POST", path, content=body, headers=headers)

    async def waits(self) -> list[Wait]:
        try:
            return _waits_in((await self.info()).get("waits") or [])
        except ReachError as error:
            if error.code != "task_not_found" or not (found := await self.waits_to_answer()):
                raise
        return found

    async def waits_to_answer(self) -> list[Wait]:
        """The task's own waits that the token is granted, even if it cannot read the task."""
        with suppress(ConfigError):  # a 0.1.0 gateway has no such route
            return _waits_in(
                (await self._gateways.ask("GET", "/v1/waits", params={"task_id": self._id})).json()
            )
        return []

    async def result(self) -> Reply:
        await self._gateways.open()
        while not self._reply:
            response = await retry_while_unavailable(
                lambda: self._gateways.ask("GET", f"{self._path}/reply", params={"wait": LONG_POLL})
            )
            self._reply = _reply_in(response)
        return with_storage(self._reply, self._gateways.storage)

    async def updates(self, after: int) -> AsyncIterator[Update]:
        await self._gateways.open()
        while True:
            with suppress(Unavailable):
                async with aclosing(self._gateways.events(f"{self._path}/events", after)) as events:
                    async for name, data in events:
                        if name == "reply":
                            self._reply = Reply.model_validate_json(data)
                            return
                        update = Update.model_validate_json(data)
                        after = update.seq
                        yield update
            await asyncio.sleep(0.25)


class GatewayBackend:
    def __init__(self, settings: Settings) -> None:
        self._gateways = _Gateways(settings)
        self.storage = self._gateways.storage

    def now(self) -> float:
        return time.time()

    async def open(self) -> None:
        await self._gateways.open()

    async def close(self) -> None:
        await self._gateways.close()

    async def call(self, request: Request, *, require_agent: bool) -> Reply:
        options = {"require_agent": require_agent, "fail_fast": True}
        with spans.sending(request) as span:
            try:
                async with asyncio.timeout(request.seconds_left()):
                    await self.open()
                    await attach_files(request, self.storage)
                    response = await retry_while_unavailable(
                        lambda: self._post(request, LONG_POLL, **options)
                    )
                    reply = _reply_in(response) or await self.track(request.task_id).result()
            except TaskError as error:
                reply = error.reply
            except Unavailable as error:
                reply = error_reply(request, Status.FAILED, "unavailable", error.message)
            except TimeoutError:
                reply = await self._overdue(request)
            if reply.error:
                spans.mark(span, reply.error.code)
        return with_storage(reply, self.storage)

    async def submit(
        self, request: Request, *, reply: bool, require_agent: bool, transaction: object = None
    ) -> GatewayTracker:
        if transaction is not None:
            raise ConfigError(
                "`transaction=` needs a client with the store, not one of the gateway. Nothing was queued."
            )
        await self.open()
        await attach_files(request, self.storage)
        request.updates |= reply  # the store is the only way on which updates reach us
        with spans.sending(request):
            try:
                async with asyncio.timeout(CONFIRM_TIMEOUT):
                    response = await retry_while_unavailable(
                        lambda: self._post(request, 0, require_agent=require_agent)
                    )
            except TimeoutError:
                raise unconfirmed(request, "The gateway") from None
        request.task_id = response.json()["task_id"]  # a named token's has the prefix of its space
        return self.track(request.task_id)

    def track(self, task_id: str) -> GatewayTracker:
        return GatewayTracker(self._gateways, task_id)

    async def discover(self, prefix: str) -> list[Capability]:
        response = await self._gateways.ask("GET", "/v1/capabilities", params={"prefix": prefix})
        return [Capability.model_validate(entry) for entry in response.json() if entry["instances"]]

    async def _post(self, request: Request, wait: float, **options: Any) -> httpx.Response:
        # Times travel as durations, so the two clocks need not agree.
        delay = request.seconds_until_due()
        left = request.seconds_left()
        submission = Submission.model_construct(
            **{name: value for name, value in request if name in Submission.model_fields},
            **options,
            delay=delay or None,
            expires=None if left is None else max(left - delay, 0),
        )
        headers = {"Content-Type": "application/json"}
        if parent := TraceContext.parse(request.traceparent, request.tracestate):
            headers |= parent.headers()
        # A 0.1.0 gateway refuses the field, even if it is null.
        body = submission.model_dump_json(exclude=None if request.meta else {"meta"})
        try:
            return await self._gateways.ask(
                "POST", "/v1/tasks", params={"wait": wait}, headers=headers, content=body
            )
        except ReachError as error:
            if error.code == "too_large":
                raise rejection(request, error.code, error.message) from None
            raise

    async def _overdue(self, request: Request) -> Reply:
        where = "The gateway does not say where it stood."
        with suppress(ReachError, TimeoutError):
            async with asyncio.timeout(LOOKUP_TIMEOUT):
                info = await self.track(request.task_id).info()
                if Status(info["status"]).ended and info["status"] != Status.TIMEOUT:
                    return await self.track(request.task_id).result()
                if info.get("on_budget"):
                    where = f"It was waiting for the budget `{info['on_budget']}` on {info['instance']}."
                elif info["instance"]:
                    where = f"It was running on {info['instance']}."
                else:
                    where = "It never started: it waited in the queue."
        message = f"No reply by the deadline. {where}"
        return error_reply(request, Status.TIMEOUT, "timeout", message, {"final": False})


def _segment(text: str) -> str:
    return quote(text, safe="").replace(".", "%2E")


def _waits_in(data: Any) -> list[Wait]:
    waits: list[Wait] = reader_for(list[Wait]).validate_python(data)
    return waits


def _reply_in(response: httpx.Response) -> Reply | None:
    return Reply.model_validate_json(response.content) if response.status_code == 200 else None

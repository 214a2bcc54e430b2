"""Runs a task by posting its params to an HTTP service."""

from __future__ import annotations

import re
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote, urlencode

import httpx
from pydantic_core import from_json, to_json

from reach_mq.agents.context import Context
from reach_mq.agents.reports import seconds_until
from reach_mq.history import spans
from reach_mq.history.trace_context import TraceContext
from reach_mq.protocol.errors import ConfigError, Fail, Retry
from reach_mq.protocol.meta import public

MAX_RETRY_AFTER = 86_400


class BadResponse(Exception):
    """Not a `Fail`, because the service may have acted: the task is dead-lettered for someone to look at."""


class TooManyRequests(Retry):
    """The service answered 429, so a budget that stands for its quota must pause."""


@dataclass(frozen=True, repr=False)
class Endpoint:
    """No message here quotes the URL or a header, since either may hold a secret.

    Requests go straight to a transport. An httpx client would log each URL and carry cookies between tasks.
    """

    capability: str
    url: httpx.URL
    headers: dict[str, str]
    repeatable: bool
    max_bytes: int

    async def post(self, params: dict[str, Any], ctx: Context, transport: httpx.AsyncBaseTransport) -> Any:
        response, body = await self.exchange(self._request(params, ctx), transport)
        if response.is_client_error:
            raise _business_failure(response, body)
        return _result(response, body)

    async def exchange(
        self, request: httpx.Request, transport: httpx.AsyncBaseTransport
    ) -> tuple[httpx.Response, bytes]:
        """The answer and its body, if that is a success or a refusal."""
        if self.url.userinfo:
            request = next(httpx.BasicAuth(self.url.username, self.url.password).auth_flow(request))
        try:
            async with aclosing(await transport.handle_async_request(request)) as response:
                self._raise_if_transient(response)
                body = await self._read(response)
        except httpx.TransportError as error:
            failure = ConnectionError(f"No answer from the endpoint: {type(error).__name__}: {error}")
            if isinstance(error, httpx.ConnectError) and not self.repeatable:
                raise Retry from failure  # nothing was sent, so it is safe to send
            raise failure from None
        if not (response.is_success or response.is_client_error):
            raise BadResponse(
                f"The endpoint answered {response.status_code}. No redirect is followed: use the final URL."
            )
        return response, body

    def _request(self, params: dict[str, Any], ctx: Context) -> httpx.Request:
        parent = spans.outgoing(ctx.trace_id) or TraceContext.stand_in(ctx.trace_id)
        headers = httpx.Headers({"Content-Type": "application/json", "Accept": "application/json"})
        headers.update(self.headers)
        headers.update(
            {
                "Accept-Encoding": "identity",
                "Idempotency-Key": _header_text(ctx.idempotency_key),
                **parent.headers(),
                "Reach-Task-Id": _header_text(ctx.task_id),
                "Reach-Capability": self.capability,
                "Reach-Attempt": str(ctx.attempt),
            }
        )
        if shown := public(ctx.meta):
            # Private keys stay here, because the caller has not chosen this service for its credentials.
            headers["Reach-Meta"] = urlencode(shown, quote_via=quote)
        return httpx.Request("POST", self.url, headers=headers, content=to_json(params))

    def _raise_if_transient(self, response: httpx.Response) -> None:
        status = response.status_code
        if status not in (408, 429) and not response.is_server_error:
            return
        failure = ConnectionError(f"The endpoint answered {status} {response.reason_phrase}.")
        after = retry_after(response.headers.get("Retry-After", ""))
        if status == 429:
            raise TooManyRequests(after) from failure
        if self.repeatable and after is not None:
            raise Retry(after) from failure
        raise failure

    async def _read(self, response: httpx.Response) -> bytes:
        # A compressed body could grow far past the limit before it is counted.
        if response.headers.get("Content-Encoding", "identity").lower() != "identity":
            raise BadResponse(
                "The endpoint compressed its answer. It must honour `Accept-Encoding: identity`."
            )
        body = bytearray()
        async for chunk in response.aiter_bytes():
            body += chunk
            if len(body) > self.max_bytes:
                raise BadResponse(
                    f"The endpoint's answer is larger than the limit of {self.max_bytes:,} bytes. "
                    "Return a link to the data, or raise REACH_MAX_MESSAGE_BYTES."
                )
        return bytes(body)


def check_url(text: str) -> httpx.URL:
    with suppress(httpx.InvalidURL, ValueError):
        url = httpx.URL(text.strip())
        if url.scheme in ("http", "https") and url.host and 0 < (url.port or 80) < 2**16:
            return url
    raise ConfigError("The endpoint must be a URL such as http://stock.internal:9001/receive.")


def check_headers(headers: dict[str, str]) -> dict[str, str]:
    for name, value in headers.items():
        if not re.fullmatch(r"[\w!#$%&'*+.^`|~-]+", name, re.ASCII):
            raise ConfigError(f"{name!r} is not the name of an HTTP header.")
        if not re.fullmatch(r"[ -~]*", value.strip()):
            raise ConfigError(f"The value of the header `{name}` must be one line of ASCII.")
    return {name: value.strip() for name, value in headers.items()}


def retry_after(header: str) -> float | None:
    """The seconds that a Retry-After header asks for, whether it is a number or a date."""
    seconds = float(header) if re.fullmatch(r"[0-9]+(\.[0-9]+)?", header) else seconds_until(header)
    return None if seconds is None else min(seconds, MAX_RETRY_AFTER)


def _header_text(text: str) -> str:
    return quote(text, safe="!#$&'()*+,/:;=?@[]")


def _result(response: httpx.Response, body: bytes) -> Any:
    if not body.strip():
        return None
    try:
        return from_json(body.decode("utf-8-sig"), allow_inf_nan=False)
    except ValueError as error:
        if response.headers.get("Content-Type", "").startswith("text/plain"):
            return body.decode(response.encoding or "utf-8")
        raise BadResponse(f"The endpoint's answer is not JSON: {error}.") from None


def _business_failure(response: httpx.Response, body: bytes) -> Fail:
    said: dict[str, Any] = {}
    with suppress(ValueError):
        if isinstance(data := from_json(body.decode("utf-8-sig")), dict):
            said = data
    status = response.status_code
    return Fail(
        str(said.get("code") or f"http_{status}")[:100],
        str(said.get("message") or f"The endpoint answered {status} {response.reason_phrase}.")[:2000],
        {"http_status": status},
    )

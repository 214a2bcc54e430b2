"""Posts replies to their `callback_url`. A callback is a task, so it has retries and a dead letter."""

from __future__ import annotations

from contextlib import aclosing
from itertools import accumulate
from typing import Any

import httpx
from pydantic_core import to_json
from standardwebhooks import Webhook

from reach_mq.agents.agent import Agent, BuiltinAgent
from reach_mq.agents.context import Context, request_of
from reach_mq.fabric.connection import FabricConnection
from reach_mq.files import grants
from reach_mq.manifest.endpoint import check_url, retry_after
from reach_mq.protocol.errors import Fail, Retry
from reach_mq.protocol.files import mentions_files
from reach_mq.protocol.messages import utc_now
from reach_mq.protocol.names import CALLBACK, callback_id
from reach_mq.server.config import GatewaySettings

TIMEOUT = 15
FIRST_DELAYS = (1, 2, 4, 8, 10, 10, 15, 30, 60, 120, 300, 600, 1800)
LATER_DELAY = 3600


def schedule(patience: float) -> list[float]:
    """The delays between attempts, as many as fit into `patience` seconds."""
    delays: list[float] = [*FIRST_DELAYS, *[LATER_DELAY] * int(patience // LATER_DELAY)]
    return [delay for delay, total in zip(delays, accumulate(delays), strict=True) if total <= patience]


def _usual_delay(attempt: int) -> float:
    return FIRST_DELAYS[attempt - 1] if attempt <= len(FIRST_DELAYS) else LATER_DELAY


def courier(
    settings: GatewaySettings, transport: httpx.AsyncBaseTransport, fabric: FabricConnection
) -> Agent:
    agent = BuiltinAgent("gateway")
    signer = Webhook(settings.webhook_secret.get_secret_value()) if settings.webhook_secret else None
    delays = schedule(settings.callback_patience)

    # No breaker: one receiver that is down must not stop the callbacks of all others.
    @agent.capability(
        CALLBACK,
        timeout=TIMEOUT,
        retries=len(delays),
        backoff=delays or 0,
        concurrency=128,
        breaker=None,
        text_param=False,
    )
    async def deliver(url: str, reply: dict[str, Any], ctx: Context) -> dict[str, int]:
        """Posts a task's reply to its `callback_url`."""
        task_id = request_of(ctx).parent_id
        # Only a worker can set `parent_id`. So a caller who comes here through an alias cannot get its own text signed.
        if not task_id or task_id != reply.get("task_id"):
            raise Fail("forbidden", f"Only workers publish `{CALLBACK}`. Submit with `callback_url`.")
        if (
            mentions_files(reply)
            and (record := await (await fabric.store()).record(task_id))
            and record.space
        ):
            await grants.grant_all(fabric.storage, record.space, reply)
        request = _request(check_url(url), reply, callback_id(task_id), signer)
        status = await _post(transport, request, _usual_delay(ctx.attempt))
        capability = str(reply.get("capability", ""))
        fabric.events.emit(
            "callback_delivered", task_id=task_id, trace_id=ctx.trace_id, capability=capability
        )
        return {"http_status": status}

    return agent


def _request(url: httpx.URL, reply: dict[str, Any], message_id: str, signer: Webhook | None) -> httpx.Request:
    body, now = to_json(reply), utc_now()
    headers = {
        "Content-Type": "application/json",
        "User-Agent": "reach-mq",
        "webhook-id": message_id,
        "webhook-timestamp": str(int(now.timestamp())),
    }
    if signer:
        headers["webhook-signature"] = signer.sign(message_id, now, body.decode())
    request = httpx.Request("POST", url, headers=headers, content=body)
    return next(httpx.BasicAuth(url.username, url.password).auth_flow(request)) if url.userinfo else request


async def _post(transport: httpx.AsyncBaseTransport, request: httpx.Request, usual_delay: float) -> int:
    """All errors but `Fail` are retried. No message quotes the URL, since it may hold a secret."""
    try:
        async with aclosing(await transport.handle_async_request(request)) as response:
            status = response.status_code  # the body says nothing that we need, and may have no end
    except httpx.TransportError as error:
        raise ConnectionError(f"No answer from the receiver: {type(error).__name__}: {error}") from None
    if response.is_success:
        return status
    if status == httpx.codes.GONE:
        raise Fail(
            "http_410", "The receiver answered 410 Gone, so it is not asked again.", {"http_status": status}
        )
    hint = " No redirect is followed: use the final URL." if response.is_redirect else ""
    failure = ConnectionError(f"The receiver answered {status}.{hint}")
    # The number of attempts is fixed. Shorter waits would spend them in a moment, and longer ones over weeks.
    asked = retry_after(response.headers.get("Retry-After", ""))
    if asked is not None and asked > usual_delay:
        raise Retry(min(asked, LATER_DELAY)) from failure
    raise failure

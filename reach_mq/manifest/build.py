"""Makes an Agent of a manifest, whether it is a trusted file or came over the network."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from pathlib import Path
from typing import Any

import httpx

from reach_mq.agents.agent import Agent
from reach_mq.agents.context import Context
from reach_mq.manifest.a2a import Delegations
from reach_mq.manifest.declare import add_budgets, add_schedules, check_grouping
from reach_mq.manifest.document import Document, Finding
from reach_mq.manifest.endpoint import Endpoint, check_headers, check_url
from reach_mq.manifest.function import Function, filling_defaults, import_function
from reach_mq.manifest.model import Entry, Manifest
from reach_mq.manifest.reader import Location
from reach_mq.manifest.schemas import with_defaults
from reach_mq.protocol.errors import ConfigError
from reach_mq.settings import Settings

VARIABLE = re.compile(r"\$\{(\w+)\}")

Lifespan = Callable[[], AbstractAsyncContextManager[httpx.AsyncBaseTransport]]


def file_agent(manifest: Manifest, document: Document) -> Agent:
    """For the operator's own file: a `handler` is imported, and `${NAME}` reads the environment."""

    def handler(at: Location, entry: Entry) -> Function:
        if entry.handler:
            with document.blame(*at, "handler"):
                function = import_function(entry.handler, Path(document.name).absolute().parent)
            return filling_defaults(function, entry.input_schema) if entry.input_schema else function
        if entry.a2a:
            return delegations.handler(entry, _endpoint(entry, document, at, _expand))
        if not entry.endpoint:
            raise ConfigError(
                "To run, a capability needs a `handler` or an `endpoint`, or an agent's URL as `a2a`."
            )
        return _posting(entry, document, at, _expand)

    delegations = Delegations(manifest.name)
    posts = any(entry.endpoint or entry.a2a for entry in manifest.entries().values())
    agent = _assemble(manifest, document, handler, _own_transport if posts else None)
    delegations.add_cancellers(agent)
    return agent


def http_agent(manifest: Manifest, transport: httpx.AsyncBaseTransport) -> Agent:
    """For a manifest from the network: it imports nothing and reads no variable.

    Every request goes through `transport`, which stays the caller's to close. Raises ConfigError.
    """
    document = Document(manifest.name)

    def handler(at: Location, entry: Entry) -> Function:
        if manifest.a2a or entry.a2a:
            raise ConfigError("A registered agent cannot have `a2a`. Run its manifest with `reach worker`.")
        if manifest.handler or entry.handler or not entry.endpoint:
            raise ConfigError("A registered agent needs an `endpoint`, and cannot have a `handler`.")
        return _posting(entry, document, at, str)

    return _assemble(manifest, document, handler, lambda: nullcontext(transport))


def outline_agent(manifest: Manifest, document: Document) -> Agent:
    """For checking: it passes every test that needs neither the handler's code nor the environment."""

    def handler(at: Location, entry: Entry) -> Function:
        if entry.endpoint and not VARIABLE.search(entry.endpoint):
            return _posting(entry, document, at, str)
        if entry.a2a and not VARIABLE.search(entry.a2a):
            _endpoint(entry, document, at, str)
        return _unrunnable

    return _assemble(manifest, document, handler, None)


def _unrunnable(**params: Any) -> Any:
    raise ConfigError("This agent was built only to be checked.")


def _assemble(
    manifest: Manifest,
    document: Document,
    handler: Callable[[Location, Entry], Function],
    lifespan: Lifespan | None,
) -> Agent:
    checks = (_name_errors, _isolation_errors, _durability_errors, _a2a_errors)
    if findings := [finding for check in checks for finding in check(manifest)]:
        raise document.refusal(findings)
    entries = manifest.entries()
    everywhere = [manifest, *entries.values()]
    with document.blame():
        agent = Agent(
            manifest.name,
            version=manifest.version,
            calls=sorted({name for entry in everywhere for name in entry.calls}),
            weight=next((entry.weight for entry in everywhere if entry.weight is not None), None),
            standby=any(entry.standby for entry in everywhere),
            lifespan=lifespan,
        )
    for at, entry in entries.items():
        with document.blame(*at):
            name, function = entry.route_key[0], handler(at, entry)
            check_grouping(document, at, name, entry, function)
            agent.capability(name, **entry.options())(function)
    add_budgets(agent, document, manifest.budgets, entries)
    add_schedules(agent, document, manifest.schedules)
    return agent


def _name_errors(manifest: Manifest) -> Iterator[Finding]:
    seen = set()
    for at, entry in manifest.entries().items():
        if not entry.route_key:
            yield Finding(at, "The key `route_key` is missing or empty. It names the capability.")
        for index, name in enumerate(entry.route_key):
            if name in seen:
                yield Finding((*at, "route_key", index), f"`{name}` is named twice. Keep one.")
            seen.add(name)


def _isolation_errors(manifest: Manifest) -> Iterator[Finding]:
    for at, entry in manifest.entries().items():
        if entry.isolate and entry.endpoint:
            yield Finding(
                (*at, "endpoint"),
                "`isolate` is for a `handler`, and an `endpoint` runs in another process already. "
                "Write `isolate` only on the capabilities that have a `handler`.",
            )


def _durability_errors(manifest: Manifest) -> Iterator[Finding]:
    for at, entry in manifest.entries().items():
        if entry.durable and entry.endpoint:
            yield Finding(
                (*at, "durable"),
                "`durable` is for a `handler`: an `endpoint` has no `ctx` with which to record steps or wait. "
                "Remove it here, and call this capability from a durable workflow or handler.",
            )
        elif entry.durable and not entry.repeatable and not entry.a2a:
            yield Finding(
                (*at, "repeatable"),
                "A `durable` handler runs again, so it cannot have `repeatable: false`. "
                "Give that to the step that pays: `ctx.step(name, function, repeatable=False)`.",
            )


def _a2a_errors(manifest: Manifest) -> Iterator[Finding]:
    for at, entry in manifest.entries().items():
        if entry.skill and not entry.a2a:
            yield Finding((*at, "skill"), "`skill` names a skill of an outside agent. Give its URL as `a2a`.")
        if entry.a2a and entry.isolate:
            yield Finding(
                (*at, "a2a"), "`isolate` is for a `handler`. An outside agent runs elsewhere already."
            )
        written = manifest.capabilities[int(at[1])] if at else manifest
        if entry.a2a and "durable" in written.model_fields_set and not entry.durable:
            yield Finding(
                (*at, "durable"), "An outside agent may ask for input, so it is always durable. Remove this."
            )


def _endpoint(entry: Entry, document: Document, at: Location, expand: Callable[[str], str]) -> Endpoint:
    with document.blame(*at, "a2a" if entry.a2a else "endpoint"):
        url = check_url(expand(entry.a2a or entry.endpoint or ""))
    with document.blame(*at, "headers"):
        headers = check_headers({name: expand(value) for name, value in entry.headers.items()})
    return Endpoint(entry.route_key[0], url, headers, entry.repeatable, Settings.load().max_message_bytes)


def _posting(entry: Entry, document: Document, at: Location, expand: Callable[[str], str]) -> Function:
    endpoint = _endpoint(entry, document, at, expand)

    async def post(ctx: Context, /, **params: Any) -> Any:
        return await endpoint.post(with_defaults(entry.input_schema, params), ctx, ctx.state)

    return post


def _expand(text: str) -> str:
    try:
        return VARIABLE.sub(lambda match: os.environ[match[1]], text)
    except KeyError as error:
        raise ConfigError(f"The environment variable {error.args[0]} is not set.") from None


@asynccontextmanager
async def _own_transport() -> AsyncIterator[httpx.AsyncBaseTransport]:
    # `concurrency` already bounds the connections.
    async with httpx.AsyncHTTPTransport(limits=httpx.Limits(max_keepalive_connections=100)) as transport:
        yield transport

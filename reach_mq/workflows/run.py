"""Runs a workflow as an ordinary handler.

Nothing is saved here. Each call is a `step`, so a run that starts again is handed the results of those that
succeeded and arrives where it was.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from reach_mq.agents.agent import Agent, handlers
from reach_mq.agents.context import Context, request_of
from reach_mq.manifest.schemas import with_defaults
from reach_mq.protocol.errors import Fail
from reach_mq.protocol.names import digest
from reach_mq.workflows import plan
from reach_mq.workflows.model import Node, Workflow

# A run mostly waits, so a worker can hold many more of them than of other tasks.
CONCURRENCY = 256
FOR_EACH_WINDOW = 64
# Nodes get this much longer than their run, so that the run is the one to report its timeout.
GRACE = 1.0


def workflow_agent(workflow: Workflow) -> Agent:
    name = workflow.workflow
    agent = Agent(
        name if len(name) <= 50 else f"{name[:41]}-{digest(name)[:8]}",
        version=workflow.version,
        calls=sorted({node.route_key for node in workflow.nodes}),
    )

    async def handler(ctx: Context, /, **payload: Any) -> dict[str, Any]:
        return await Run(workflow, with_defaults(workflow.input_schema, payload), ctx).finish()

    # Retries and the breaker belong to the nodes' own capabilities, and `timeout_ms` limits the whole run.
    options: dict[str, Any] = {"timeout": None, "concurrency": CONCURRENCY, **workflow.options()}
    nodes = [
        {"node_id": node.node_id, "route_key": node.route_key, "waits_for": sorted(node.waits_for)}
        for node in workflow.nodes
    ]
    agent.capability(name, retries=0, breaker=None, **options)(handler)
    handlers(agent)[name].description.graph = {"nodes": nodes}
    return agent


class Run:
    def __init__(self, workflow: Workflow, payload: dict[str, Any], ctx: Context) -> None:
        self.workflow = workflow
        self.ctx = ctx
        self.results = plan.Results({"payload": payload})
        self.started: set[str] = set()
        self.ends_at = time.monotonic() + workflow.timeout_ms / 1000 + GRACE if workflow.timeout_ms else None

    async def finish(self) -> dict[str, Any]:
        async with _side_by_side() as group:
            self._start_due(group)
        return plan.result(self.workflow, self.results)

    def _start_due(self, group: asyncio.TaskGroup) -> None:
        for node in plan.due(self.workflow, self.results):
            if node.node_id not in self.started:
                self.started.add(node.node_id)
                group.create_task(self._visit(node, group))

    async def _visit(self, node: Node, group: asyncio.TaskGroup) -> None:
        with _naming(node):
            outcome = await self._settle(node)
        await self._report(node, outcome)
        self._start_due(group)

    async def _settle(self, node: Node) -> str:
        try:
            if not plan.should_run(node, self.results.scope):
                self.results = self.results.skipped(node)
                return "skipped"
            await self._report(node, "running")
            output = await self._output(node)
        except Fail as error:
            self.results = self.results.failed(node, error)
            return "failed"
        self.results = self.results.succeeded(node, output)
        return "succeeded"

    async def _report(self, node: Node, state: str) -> None:
        await self.ctx.progress(
            len(self.results.ended) / len(self.workflow.nodes), f"{node.node_id}: {state}"
        )

    async def _output(self, node: Node) -> Any:
        calls = plan.calls(node, self.results.scope)
        if node.for_each is None:
            return await self._call(node, next(calls))
        outputs: list[Any] = []
        window = asyncio.Semaphore(FOR_EACH_WINDOW)

        async def fill(index: int, call: plan.Call) -> None:
            outputs[index] = await self._call(node, call)
            window.release()

        async with _side_by_side() as group:
            for index, call in enumerate(calls):
                await window.acquire()
                outputs.append(None)
                group.create_task(fill(index, call))
        return outputs

    async def _call(self, node: Node, call: plan.Call) -> Any:
        limits = [node.timeout_ms / 1000] if node.timeout_ms else []
        if self.ends_at:
            limits.append(max(self.ends_at - time.monotonic(), 0.001))
        reply = await self.ctx.call(
            node.route_key,
            call.params,
            step=call.step,
            idempotency_key=call.idempotency_key,
            timeout=min(limits, default=None),
            priority=request_of(self.ctx).priority if node.priority is None else node.priority,
        )
        if error := reply.error:
            raise Fail(error.code, error.message, {**(error.details or {}), "step": call.step})
        return reply.result


@asynccontextmanager
async def _side_by_side() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first error bare."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None


@contextmanager
def _naming(node: Node) -> Iterator[None]:
    try:
        yield
    except Fail as error:
        details = dict(error.details or {})
        step = details.pop("step", node.node_id)
        details |= {"node": node.node_id, "capability": node.route_key}
        raise Fail(error.code, f"Node `{step}`: {error.message}", details) from None

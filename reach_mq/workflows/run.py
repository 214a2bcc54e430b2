"""Runs a workflow as an ordinary handler.

Nothing is saved here. Each call is a `step`, so a run that starts again is handed the results of those that
succeeded and arrives where it was. A durable run also gets its failures, signals and sleeps from its journal.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import Any

from reach_mq.agents.agent import Agent, handlers
from reach_mq.agents.context import Context, request_of
from reach_mq.manifest.declare import add_budgets, add_schedules, check_grouping
from reach_mq.manifest.document import Document
from reach_mq.manifest.schemas import misfit, with_defaults
from reach_mq.protocol.errors import ConfigError, Fail, ReachError
from reach_mq.protocol.messages import TaskError
from reach_mq.protocol.names import digest
from reach_mq.store.journal import OUR_OWN
from reach_mq.workflows import plan
from reach_mq.workflows.model import Node, Wait, Workflow

# A run mostly waits, so a worker can hold many more of them than of other tasks.
CONCURRENCY = 256
FOR_EACH_WINDOW = 64
# Nodes get this much longer than their run, so that the run is the one to report its timeout.
GRACE = 1.0


def workflow_agent(workflow: Workflow, document: Document) -> Agent:
    name = workflow.workflow
    agent = Agent(
        name if len(name) <= 50 else f"{name[:41]}-{digest(name)[:8]}",
        version=workflow.version,
        calls=sorted({callee for _, callee in workflow.callees()}),
    )
    new_run = DurableRun if workflow.is_durable else Run

    async def handler(ctx: Context, /, **payload: Any) -> dict[str, Any]:
        return await new_run(workflow, with_defaults(workflow.input_schema, payload), ctx).finish()

    check_grouping(document, (), name, workflow, handler)
    # Retries and the breaker belong to the nodes' own capabilities, and `timeout_ms` limits the whole run.
    options: dict[str, Any] = {"timeout": None, "concurrency": CONCURRENCY, **workflow.options()}
    agent.capability(name, retries=0, breaker=None, durable=workflow.is_durable, **options)(handler)
    handlers(agent)[name].description.graph = {"nodes": [_described(node) for node in workflow.nodes]}
    add_budgets(agent, document, workflow.budgets, {(): workflow})
    add_schedules(agent, document, workflow.schedules)
    return agent


def _described(node: Node) -> dict[str, Any]:
    """Readers of a graph rely on a `route_key`, so a node that calls nothing has an empty one."""
    described = {
        "node_id": node.node_id,
        "route_key": node.route_key,
        "waits_for": sorted(node.waits_for),
        "wait": node.awaited and node.awaited.name,
        "sleep_ms": node.sleep_ms,
        "undo": node.undo and node.undo.route_key,
    }
    return {key: value for key, value in described.items() if value is not None}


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
            await self._report(node, "running" if node.route_key else "waiting")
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
        return await self._call_each(node, calls)

    async def _call_each(self, node: Node, calls: Iterator[plan.Call]) -> list[Any]:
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

    def _timeout(self, node: Node) -> float | None:
        limits = [node.timeout_ms / 1000] if node.timeout_ms else []
        if self.ends_at:
            limits.append(max(self.ends_at - time.monotonic(), 0.001))
        return min(limits, default=None)

    async def _call(self, node: Node, call: plan.Call) -> Any:
        reply = await self.ctx.call(
            node.route_key,
            call.params,
            step=call.step,
            idempotency_key=call.idempotency_key,
            timeout=self._timeout(node),
            priority=request_of(self.ctx).priority if node.priority is None else node.priority,
        )
        if error := reply.error:
            # By this cause a journal knows that the run ends with the child's failure, which a replay tries again.
            details = {**(error.details or {}), "step": call.step}
            raise Fail(error.code, error.message, details) from TaskError(reply)
        return reply.result


class DurableRun(Run):
    """It starts over after each suspension. So nothing that it decides may depend on the order in which calls end."""

    def __init__(self, workflow: Workflow, payload: dict[str, Any], ctx: Context) -> None:
        super().__init__(workflow, payload, ctx)
        self.signals: dict[str, Any] = {}

    async def _report(self, node: Node, state: str) -> None:
        # As a step it is sent only once.
        await self.ctx.step(f"{OUR_OWN}{node.node_id}: {state}", super()._report, node, state)

    def _timeout(self, node: Node) -> float | None:
        """What is left of the run's time would depend on when it was last resumed."""
        return _seconds(node.timeout_ms or self.workflow.timeout_ms)

    async def _output(self, node: Node) -> Any:
        if node.route_key:
            return await super()._output(node)
        if node.undo:
            await self._register_undo(node, next(plan.calls(node, self.results.scope)))
        if node.awaited:
            return await self._wait(node.awaited)
        await self.ctx.sleep(node.node_id, _seconds(node.sleep_ms) or 0)
        return None

    async def _wait(self, wait: Wait) -> Any:
        name, schema = wait.name, wait.schema_
        if name not in self.signals:
            question, timeout = plan.question(wait, self.results.scope), _seconds(wait.timeout_ms)
            try:
                self.signals[name] = await self.ctx.wait(
                    name, type=schema, timeout=timeout, question=question
                )
            except ConfigError as error:  # all but the size of the question was checked with the file
                raise Fail("too_large", error.message) from None
        elif schema and misfit(self.signals[name], schema, schema):
            raise Fail(
                "invalid_value", f"An earlier node took the signal `{name}`, which does not fit `schema`."
            )
        data = self.signals[name]
        return with_defaults(schema, data) if isinstance(data, dict) else data

    async def _call(self, node: Node, call: plan.Call) -> Any:
        await self._register_undo(node, call)
        return await super()._call(node, call)

    async def _register_undo(self, node: Node, call: plan.Call) -> None:
        try:
            if node.undo:
                await self.ctx.on_failure(call.step, node.undo.route_key, call.undo_params)
        except TaskError as error:
            raise _UndoRefused(
                error.code, f"Its undo was refused, so it has not run. {error.message}"
            ) from None

    async def _call_each(self, node: Node, calls: Iterator[plan.Call]) -> list[Any]:
        """A run that goes on from a failure must make the same calls again, and find the same failure.

        So under `on_error: skip` the window moves in order, and the first failure is the one with the lowest index.
        """
        if node.on_error == "fail":
            return await super()._call_each(node, calls)
        tasks: list[asyncio.Task[Any]] = []
        unmade: list[Fail] = []
        async with _side_by_side() as group:
            try:
                for call in calls:
                    if len(tasks) >= FOR_EACH_WINDOW and isinstance(await tasks[-FOR_EACH_WINDOW], Fail):
                        break
                    tasks.append(group.create_task(self._result_or_failure(node, call)))
            except Fail as error:
                unmade.append(error)
        outputs = [task.result() for task in tasks]
        if failures := [each for each in outputs if isinstance(each, Fail)] + unmade:
            raise failures[0]
        return outputs

    async def _result_or_failure(self, node: Node, call: plan.Call) -> Any:
        try:
            return await self._call(node, call)
        except Fail as error:
            return error


class _UndoRefused(ReachError):
    """This is not a `Fail`, so that `on_error: skip` cannot skip it.

    The refusal is not in the journal, so a later run might decide differently.
    """

    details = None


def _seconds(milliseconds: int | None) -> float | None:
    return milliseconds / 1000 if milliseconds else None


@asynccontextmanager
async def _side_by_side() -> AsyncIterator[asyncio.TaskGroup]:
    """A task group that raises its first error bare."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as errors:
        first, *others = errors.exceptions
        # Nodes that have failed in the same moment end the run too, so a replay tries them all again.
        causes = [each.__cause__ for each in (first, *others) if isinstance(each.__cause__, Exception)]
        raise first from ExceptionGroup("Failed calls", causes) if causes else None


@contextmanager
def _naming(node: Node) -> Iterator[None]:
    try:
        yield
    except (Fail, _UndoRefused) as error:
        details = dict(error.details or {})
        step = details.pop("step", node.node_id)
        details |= {"node": node.node_id} | ({"capability": node.route_key} if node.route_key else {})
        raise Fail(error.code, f"Node `{step}`: {error.message}", details) from error.__cause__

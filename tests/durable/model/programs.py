"""What a made-up handler consists of, and the agent that runs it.

A part is named by its place: `p.2.0` is the first part within the third of the program `p`.
"""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from reach_mq import Agent, Context, Fail, Retry, StepError, TaskError, WaitTimeout

DEPTH = 3
ERRORS = {"fail": partial(Fail, "NO"), "retry": lambda _: Retry(), "error": ValueError}


@dataclass(frozen=True)
class Step:
    outcomes: tuple = ("ok",)  # of its executions in turn, and then the last again
    repeatable: bool = True
    uses: int = 0  # so many of its failures are caught; with 0 the first ends the handler
    chunks: int = 0
    seconds: float = 0
    stubborn: bool = False  # it goes on when it is cancelled
    inner: tuple = ()  # steps and children that it begins with


@dataclass(frozen=True)
class Sleep:
    seconds: float


@dataclass(frozen=True)
class Wait:
    timeout: float | None = None
    uses: int = 0


@dataclass(frozen=True)
class Child:
    body: tuple | Step  # the parts of a durable child, or all that a plain one does
    how: str = "call"  # or `submit`, `join` or `stream`
    uses: int = 0
    named: bool = False
    timeout: float | None = None


@dataclass(frozen=True)
class Undo:
    fails: bool = False
    seconds: float = 0


@dataclass(frozen=True)
class Emit:
    pass


@dataclass(frozen=True)
class Raise:
    what: str = "fail"  # `retry` is raised only once


@dataclass(frozen=True)
class Together:
    branches: tuple
    how: str = "gather"  # or `group`


@dataclass(frozen=True)
class Swallow:
    """`except BaseException` around its parts. When it is stopped, it returns or goes on."""

    parts: tuple
    returns: bool = False


def places(parts, name="p", program="p"):
    """The name of each part, with the part and the name of the program that it belongs to."""
    for index, part in enumerate(parts):
        yield (here := f"{name}.{index}"), part, program
        if isinstance(part, Child) and isinstance(part.body, tuple):
            yield from places(part.body, here, here)
        elif isinstance(part, Step):
            yield from places(part.inner, here, program)
        elif isinstance(part, Swallow):
            yield from places(part.parts, here, program)
        elif isinstance(part, Together):
            for number, branch in enumerate(part.branches):
                yield from places(branch, f"{here}.{number}", program)


class _Returned(BaseException):
    pass


class Run:
    """One run of a durable handler. Its result is the chunks that its readers should end with."""

    def __init__(self, witness, ctx, depth):
        self.witness, self.ctx, self.depth = witness, ctx, depth
        self.chunks, self.caught = [], []

    async def parts(self, parts, name):
        for index, part in enumerate(parts):
            await getattr(self, f"_{type(part).__name__.lower()}")(part, f"{name}.{index}")

    async def _trying(self, name, uses, use):
        """`use` is given a function to call once it has begun, from when earlier failures must stand."""
        for number in range(max(uses, 1)):
            go_on = partial(self.witness.went_on_from, list(self.caught))
            try:
                value = await use(go_on)
            except (Fail, StepError, TaskError) as error:
                failure = (name, number, getattr(error, "task_id", None) or str(error))
                self.witness.got(*failure, failed=True)
                if not uses:
                    raise
                self.caught.append(failure)
            else:
                go_on()
                self.witness.got(name, number, value, failed=False)
                return value
        return None

    async def _step(self, step, name):
        async def use(go_on):
            async def work():
                within = Run(self.witness, self.ctx, self.depth)
                if step.inner:
                    go_on()
                    await within.parts(step.inner, name)
                value = await effect(self.witness, self.ctx, step, name, go_on)
                return {**value, "chunks": within.chunks + value["chunks"]}

            return await self.ctx.step(name, work, repeatable=step.repeatable)

        value = await self._trying(name, step.uses, use)
        self.chunks += value["chunks"] if value else []

    async def _sleep(self, sleep, name):
        caught = list(self.caught)
        self.witness.began_sleep(name)
        await self.ctx.sleep(name, sleep.seconds)
        self.witness.went_on_from(caught)
        self.witness.woke(name, sleep.seconds)

    async def _wait(self, wait, name):
        for number in range(max(wait.uses, 1)):
            caught = list(self.caught)
            try:
                data = await self.ctx.wait(name, type=int, timeout=wait.timeout)
            except WaitTimeout:
                self.witness.answered(name, number, None)
                if not wait.uses:
                    raise
            else:
                self.witness.went_on_from(caught)
                self.witness.answered(name, number, data)
                return

    async def _child(self, child, name):
        ctx, options = self.ctx, {"step": name} if child.named or child.how == "stream" else {}
        if isinstance(child.body, tuple):
            capability = f"durable{self.depth + 1}"
        else:
            capability = "plain" if child.body.repeatable else "once"

        async def use(_):
            if child.how == "call":
                return (await ctx.call(capability, {"name": name}, timeout=child.timeout, **options)).unwrap()
            if child.how == "stream":
                chunks = []
                async for chunk in ctx.stream(capability, {"name": name}, **options):
                    chunks.append(chunk)
                    if not self.witness.is_in_a_branch(name):
                        await self._emit(None, str(chunk))
                self.witness.streamed(name, chunks)
                return sorted(map(str, chunks))
            task = await ctx.submit(capability, {"name": name}, **options)
            return (await ctx.join([task]))[0].unwrap() if child.how == "join" else "submitted"

        await self._trying(name, child.uses, use)

    async def _undo(self, undo, name):
        await self.ctx.on_failure(name, "undo", {"name": name})
        self.witness.registered(name)

    async def _emit(self, emit, name):
        await self.ctx.emit(name)
        self.chunks.append(name)

    async def _raise(self, part, name):
        if part.what != "retry" or self.witness.is_first(name):
            raise ERRORS[part.what](name)

    async def _together(self, together, name):
        branches = [self.parts(branch, f"{name}.{n}") for n, branch in enumerate(together.branches)]
        if together.how == "gather":
            await asyncio.gather(*branches)
            return
        async with asyncio.TaskGroup() as group:
            for branch in branches:
                group.create_task(branch)

    async def _swallow(self, swallow, name):
        try:
            await self.parts(swallow.parts, name)
        except BaseException:
            if not self.ctx.cancelled:
                raise
            if swallow.returns:
                raise _Returned from None


async def effect(witness, ctx, step, name, go_on=lambda: None):
    with witness.executing(name, ctx) as execution:
        go_on()
        chunks = [f"{name}#{execution.number}/{n}" for n in range(step.chunks)]
        for chunk in chunks:
            await ctx.emit(chunk)
            await asyncio.sleep(step.seconds / 10)
        with suppress(*[asyncio.CancelledError] * step.stubborn):
            await asyncio.sleep(step.seconds)
        if step.stubborn and ctx.cancelled:
            await asyncio.sleep(0.3)
        execution.outcome = step.outcomes[min(execution.number, len(step.outcomes) - 1)]
        if execution.outcome != "ok":
            raise ERRORS[execution.outcome](f"{name}#{execution.number}")
        return {"number": execution.number, "chunks": chunks}


def agent_for(witness):
    agent, options = Agent("model", calls=["*"]), {"retries": 2, "backoff": 0.25, "breaker": None}

    def offer(depth):
        @agent.capability(f"durable{depth}", durable=True, **options)
        async def durable(name: str, ctx: Context):
            run = Run(witness, ctx, depth)
            with witness.executing(name, ctx), suppress(_Returned):
                await run.parts(witness.bodies[name], name)
                return {"chunks": run.chunks}
            return "swallowed"

    for depth in range(DEPTH):
        offer(depth)

    async def plain(name: str, ctx: Context):
        return await effect(witness, ctx, witness.bodies[name], name)

    agent.capability("plain", **options)(plain)
    agent.capability("once", repeatable=False, **options)(plain)

    @agent.capability("undo", **options)
    async def undo(name: str, ctx: Context):
        part = witness.parts[name]
        await effect(witness, ctx, Step(("fail" if part.fails else "ok",), seconds=part.seconds), name)

    return agent

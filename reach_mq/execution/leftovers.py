"""The threads, programs and tasks that an attempt begins through asyncio, and that can outlive it.

Cancelling a handler stops none of these, and asyncio keeps no list of them. So while a worker runs, the four
methods by which its event loop begins work are wrapped. They note what an attempt begins, and change nothing else.
"""

from __future__ import annotations

import asyncio
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import partial
from typing import TYPE_CHECKING, Any

from reach_mq.agents.journal import current_step
from reach_mq.execution import busy_threads
from reach_mq.execution.frames import module_of

if TYPE_CHECKING:
    import psutil

Starter = asyncio.Task[Any] | None
KILL_AFTER = 1.0  # seconds between SIGTERM and SIGKILL
# A retry does not wait for the asyncio tasks of these packages. They only keep a connection, or wait for
# a child task, and a child's key already keeps it from running twice.
OUR_OWN = ("reach_mq", "aiormq", "aio_pika")

current: ContextVar[Leftovers | None] = ContextVar("leftovers", default=None)


class Leftovers:
    """A thread or program counts once the task that started it has ended. Until then that task answers for it."""

    __slots__ = ("_dying", "programs", "tasks", "tasks_of_steps", "threads")

    def __init__(self) -> None:
        self.threads: dict[Future[Any], Starter] = {}
        self.programs: dict[asyncio.SubprocessTransport, Starter] = {}
        self.tasks: set[asyncio.Task[Any]] = set()
        self.tasks_of_steps: set[asyncio.Task[Any]] = set()  # those of them that were begun within one
        self._dying: list[psutil.Process] = []

    def __bool__(self) -> bool:
        return bool(self.threads or self.programs or self.tasks)

    @property
    def running(self) -> bool:
        """Whether a thread that nobody waits for, or a program that was told to end, still runs."""
        abandoned = [work for work, starter in list(self.threads.items()) if _has_ended(starter)]
        return not all(work.done() for work in abandoned) or any(map(_alive, self._dying))

    @property
    def tasks_running(self) -> bool:
        return any(_package_of(task) not in OUR_OWN for task in self.tasks)

    def disown(self) -> None:
        """The tasks are waited for no longer, so their threads and programs count from now on."""
        self.threads.update(dict.fromkeys(self.threads))
        self.programs = dict.fromkeys(self.programs)

    def end_programs(self) -> None:
        """End the programs that nobody waits for, and all that they have started."""
        for program in [program for program, starter in self.programs.items() if _has_ended(starter)]:
            del self.programs[program]
            if program.get_returncode() is None:
                family = _family(program.get_pid())
                self._dying += family
                _signal(family, "terminate")
                asyncio.get_running_loop().call_later(KILL_AFTER, _signal, family, "kill")


def _has_ended(starter: Starter) -> bool:
    return starter is None or starter.done()


def _package_of(task: asyncio.Task[Any]) -> str:
    return module_of(task).partition(".")[0]


def _family(pid: int) -> list[psutil.Process]:
    import psutil  # slow to import, and few handlers start programs

    with suppress(psutil.Error):
        process = psutil.Process(pid)
        return [process, *process.children(recursive=True)]
    return []


def _signal(processes: list[psutil.Process], method: str) -> None:
    import psutil

    for process in processes:
        with suppress(psutil.Error):
            getattr(process, method)()


def _alive(process: psutil.Process) -> bool:
    import psutil

    with suppress(psutil.Error):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def _create_task(original: Callable[..., Any], coro: Any, **options: Any) -> Any:
    task = original(coro, **options)
    context = options.get("context")
    if (leftovers := current.get() if context is None else context.get(current)) is not None:
        leftovers.tasks.add(task)
        task.add_done_callback(leftovers.tasks.discard)
        if current_step.get():
            leftovers.tasks_of_steps.add(task)
            task.add_done_callback(leftovers.tasks_of_steps.discard)
    return task


def _run_in_executor(
    original: Callable[..., Any], executor: Executor | None, func: Callable[..., Any], *args: Any
) -> Any:
    if (leftovers := current.get()) is None:
        return original(executor, func, *args)
    # Once it is cancelled, asyncio's future no longer tells whether the function runs. This one does.
    work: Future[Any]
    if executor:
        work = executor.submit(func, *args)
        waiter = asyncio.wrap_future(work)
    else:
        work = Future()
        waiter = original(None, _run_as, work, busy_threads.noted(partial(func, *args)))
        waiter.add_done_callback(lambda _: work.cancel())
    leftovers.threads[work] = asyncio.current_task()
    work.add_done_callback(leftovers.threads.pop)
    return waiter


def _run_as(work: Future[None], function: Callable[[], Any]) -> Any:
    if not work.set_running_or_notify_cancel():
        return None
    try:
        return function()
    finally:
        work.set_result(None)


async def _start_program(original: Callable[..., Any], *args: Any, **options: Any) -> Any:
    program, protocol = await original(*args, **options)
    if (leftovers := current.get()) is not None:
        running = {each: task for each, task in leftovers.programs.items() if each.get_returncode() is None}
        leftovers.programs = running | {program: asyncio.current_task()}
    return program, protocol


_WRAPPERS: dict[str, Callable[..., Any]] = {
    "create_task": _create_task,
    "run_in_executor": _run_in_executor,
    "subprocess_exec": _start_program,
    "subprocess_shell": _start_program,
}
_workers: Counter[asyncio.AbstractEventLoop] = Counter()


@contextmanager
def watching() -> Iterator[None]:
    """Wrap the running loop's methods, until the last worker on it has left."""
    loop = asyncio.get_running_loop()
    _workers[loop] += 1
    if _workers[loop] == 1:
        for name, wrapper in _WRAPPERS.items():
            setattr(loop, name, partial(wrapper, getattr(loop, name)))
    try:
        yield
    finally:
        _workers[loop] -= 1
        if not _workers[loop]:
            del _workers[loop]
            for name, wrapper in _WRAPPERS.items():
                # If someone else has wrapped ours meanwhile, theirs stays.
                if getattr(method := getattr(loop, name), "func", None) is wrapper:
                    setattr(loop, name, method.args[0])

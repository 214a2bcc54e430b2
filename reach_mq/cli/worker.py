"""`reach worker`."""

from __future__ import annotations

import asyncio
import re
import socket
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reach_mq.cli.common import LogFormat, LogFormatOption, LogLevel, LogLevelOption, Url, report
from reach_mq.cli.startup import lasting_imports
from reach_mq.protocol.errors import ConfigError, ReachError

if TYPE_CHECKING:
    from reach_mq.agents.agent import Agent
    from reach_mq.cli.programs import Programs
    from reach_mq.worker.runtime import WorkerRuntime

app = typer.Typer()


@app.command()
def worker(
    targets: Annotated[
        list[str],
        typer.Argument(metavar="TARGET", help="module, module:agent, file.py, a manifest or a workflow."),
    ],
    url: Url = None,
    processes: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=256,
            help="Run this many processes, and restart any that dies. Default: one, which is not restarted.",
        ),
    ] = None,
    max_tasks: Annotated[
        int | None,
        typer.Option(min=1, help="Replace a process once it has run this many tasks. Implies --processes 1."),
    ] = None,
    max_memory: Annotated[
        str | None,
        typer.Option(
            metavar="SIZE",
            help="Replace a process that has grown beyond this, such as 500MB or 2GiB. Implies --processes 1.",
        ),
    ] = None,
    grace: Annotated[float, typer.Option(min=0, help="Seconds that running tasks get after SIGTERM.")] = 25,
    name: Annotated[str | None, typer.Option(help="Run the agent under this name.")] = None,
    agent_version: Annotated[str | None, typer.Option(help="Run the agents as this version.")] = None,
    weight: Annotated[
        float | None,
        typer.Option(
            help="The agents' weight, unless an operator has set one. "
            "It is relative to those of the other pools; unset counts as 100."
        ),
    ] = None,
    reload: Annotated[bool, typer.Option("--reload", help="Restart when a source file changes.")] = False,
    log_format: LogFormatOption = LogFormat.AUTO,
    log_level: LogLevelOption = LogLevel.INFO,
    health_port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="Serve /livez, /readyz and /metrics here.")
    ] = None,
    health_host: Annotated[str, typer.Option(help="The address of the health port.")] = "0.0.0.0",
) -> None:
    """Run agents until SIGTERM or Ctrl-C."""
    with lasting_imports():
        from reach_mq.cli import health, logs
        from reach_mq.cli.processes import CHILD_EXIT_BASE, Parent, adopted
        from reach_mq.protocol.log import get_logger

    logs.configure(log_format, log_level)
    max_bytes = None if max_memory is None else _bytes_in(max_memory)
    as_child = adopted()
    listener = as_child.listener if as_child else None
    if health_port and not as_child:
        listener = health.listen(health_host, health_port)
    if (processes or reload or max_tasks or max_bytes) and not as_child:
        files = [path for target in targets if (path := Path(target.partition(":")[0]).absolute()).is_file()]
        parent = Parent(processes or 1, [Path.cwd(), *files] if reload else [], grace)
        if listener:
            health.serve(listener, health.probes(parent.ready) | health.merged_metrics(parent.metrics))
        raise typer.Exit(asyncio.run(parent.run()))

    with lasting_imports():
        from reach_mq.cli.programs import Programs
        from reach_mq.cli.targets import load_agents
        from reach_mq.settings import Settings
        from reach_mq.worker.runtime import WorkerRuntime

    programs = Programs()
    programs.watch()
    try:
        agents = _override(load_agents(targets), name, agent_version, weight)
        runtime = WorkerRuntime(agents, Settings.load(url=url), grace)
        if as_child:
            _serve_parent(runtime, as_child.board, grace, max_tasks, max_bytes)
        _work(runtime, programs, listener, measured=bool(health_port))
        code = _exit_code(runtime)
    except ReachError as error:
        raise typer.Exit(report(error) + (CHILD_EXIT_BASE if as_child else 0)) from None
    except Exception:
        get_logger("reach_mq.worker").exception("the worker failed")
        raise typer.Exit(1 + (CHILD_EXIT_BASE if as_child else 0)) from None
    raise typer.Exit(code)


def _bytes_in(size: str) -> int:
    from pydantic import ByteSize, TypeAdapter

    # A bare number is refused, because other workers take it for bytes, for KiB or for MB.
    if re.fullmatch(r"\d{1,15}(\.\d+)? ?[kmgt]i?b?", size, re.IGNORECASE):
        count = TypeAdapter(ByteSize).validate_python(size.lower().removesuffix("b") + "b")
        if count:
            return int(count)
    raise ConfigError(
        f"--max-memory needs a size with its unit, such as 500MB or 2GiB, and not `{size:.40}`."
    )


def _serve_parent(
    worker: WorkerRuntime, notes: int | None, grace: float, max_tasks: int | None, max_bytes: int | None
) -> None:
    from reach_mq.cli import board
    from reach_mq.worker.recycling import memory_in_use

    if max_bytes and (used := memory_in_use()) > max_bytes:
        raise ConfigError(
            f"The worker uses {used / 2**20:.0f} MiB before its first task, which is more than --max-memory. "
            "Raise that limit."
        )
    worker.recycle(max_tasks, max_bytes)
    if notes is not None:
        writer = board.Writer(notes, worker, grace)
        worker.before_work = writer.start
        worker.run_watchers.append(writer)


def _exit_code(worker: WorkerRuntime) -> int:
    from reach_mq.cli.processes import RETIRED

    return RETIRED if worker.stopping.retiring else 0


def _override(
    agents: list[Agent], name: str | None, version: str | None, weight: float | None
) -> list[Agent]:
    from reach_mq.agents.agent import check_weight
    from reach_mq.protocol.names import check_pool_part

    if name and len(agents) > 1:
        raise ConfigError(
            f"--name fits one agent, and the targets have {len(agents)}. Pick one: `module:agent`."
        )
    for agent in agents:
        agent.name = check_pool_part("name", name or agent.name)
        agent.version = check_pool_part("version", version or agent.version)
        agent.weight = agent.weight if weight is None else check_weight(weight)
    return agents


def _work(
    worker: WorkerRuntime, programs: Programs, listener: socket.socket | None, *, measured: bool
) -> None:
    from reach_mq.cli import ending, health

    if listener:
        # A child always answers its parent's probes, but pays for metrics only if someone can read them.
        metrics = health.metrics(worker) if measured else {}
        health.serve(listener, health.probes(lambda: worker.ready, lambda: worker.why_dead) | metrics)

    async def run() -> None:
        await worker.run_until_signal(worker)
        if worker.handlers_remain():
            # Python would wait for them for ever. Their tasks are handed back, and start once we are gone.
            programs.end(at_once=True)
            worker.lease.end_in(1)
            ending.exit_now(_exit_code(worker))
        ending.exit_within(worker.stopping.grace_left, _exit_code(worker), programs)

    asyncio.run(run())

"""`reach worker`."""

from __future__ import annotations

import asyncio
import gc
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
    as_child = adopted()
    listener = as_child or (health.listen(health_host, health_port) if health_port else None)
    if (processes or reload) and not as_child:
        files = [path for target in targets if (path := Path(target.partition(":")[0]).absolute()).is_file()]
        parent = Parent(processes or 1, [Path.cwd(), *files] if reload else [])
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
        _work(runtime, programs, listener, measured=bool(health_port))
    except ReachError as error:
        raise typer.Exit(report(error) + (CHILD_EXIT_BASE if as_child else 0)) from None
    except Exception:
        get_logger("reach_mq.worker").exception("the worker failed")
        raise typer.Exit(1 + (CHILD_EXIT_BASE if as_child else 0)) from None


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
        health.serve(listener, health.probes(lambda: worker.ready) | metrics)

    async def run() -> None:
        await worker.run_until_signal(worker)
        if worker.handlers_remain():
            # Python would wait for them for ever. Their tasks are handed back, and start once we are gone.
            programs.end(at_once=True)
            worker.lease.end_in(1)
            ending.exit_now(0)
        ending.exit_within(worker.grace_left, 0, programs)

    # What was imported stays, so the collector need not search it. Its thresholds are the handlers' business.
    gc.freeze()
    asyncio.run(run())

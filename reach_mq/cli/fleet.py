"""Looking at the fabric: `reach queues`, `agents`, `capabilities` and `doctor`."""

from __future__ import annotations

import asyncio
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reach_mq.cli.common import Json, Url, ago, err, out, print_json, print_table, printable, with_fabric
from reach_mq.protocol.errors import ReachError

if TYPE_CHECKING:
    from reach_mq.admin.overview import AgentInfo, QueueInfo
    from reach_mq.fabric.connection import FabricConnection
    from reach_mq.history.versions import VersionFigures

app = typer.Typer()

HISTORY_PATIENCE = 5  # seconds; what has been read is kept, so the next run goes on from there


class Period(StrEnum):
    QUARTER = "15m"
    HOUR = "1h"
    DAY = "24h"
    WEEK = "7d"


@app.command()
def queues(url: Url = None, json: Json = False) -> None:
    """Show each queue's depth, consumers and held-up tasks."""
    from reach_mq.admin import overview

    async def look(fabric: FabricConnection) -> list[QueueInfo]:
        await fabric.directory.warmed()  # only the workers know who waits for a budget
        return await overview.queues(fabric)

    found = with_fabric(url, look)
    if json:
        return print_json(found)
    rows = [(q.name, q.kind, q.ready, q.consumers, q.parked, _why_waiting(q)) for q in found]
    return print_table(["QUEUE", "KIND", "READY", "CONSUMERS", "PARKED", "WHY"], rows, empty="No queues yet.")


def _why_waiting(queue: QueueInfo) -> str:
    running = [
        f"{count:,} running, waiting for the budget {name}" for name, count in (queue.on_budget or {}).items()
    ]
    return "; ".join(filter(None, [str(queue.parked_for or ""), *sorted(running)]))


@app.command()
def agents(
    since: Annotated[Period, typer.Option(help="The period of the versions' figures.")] = Period.HOUR,
    url: Url = None,
    json: Json = False,
) -> None:
    """Show the live instances, and how each version has done."""
    from reach_mq.admin import overview

    async def look(fabric: FabricConnection) -> tuple[list[AgentInfo], list[VersionFigures] | None]:
        figures = await _versions(fabric, since)
        return await overview.agents(fabric, figures), figures

    found, figures = with_fabric(url, look)
    if json:
        return print_json(found)
    _print_instances(found)
    if figures:
        out.print(f"\nBy version, in the last {since}:")
        _print_versions(figures)
    return None


async def _versions(fabric: FabricConnection, period: Period) -> list[VersionFigures] | None:
    from reach_mq.admin.traces import History
    from reach_mq.history.figures import WINDOWS

    if not (history := History(fabric)).on:
        return None
    try:
        async with asyncio.timeout(HISTORY_PATIENCE):
            await history.follower.catch_up()
        return await history.versions(WINDOWS[period])
    except TimeoutError:
        err.print(
            "History is still being read, so the versions' figures are left out. Run this again for them."
        )
    except ReachError as error:
        err.print(f"The versions' figures are left out. {error.message}")
    return None


def _print_versions(figures: list[VersionFigures]) -> None:
    from reach_mq.history.traces import duration

    counts = ["tasks", "succeeded", "failed", "rejected", "timeout", "cancelled", "retried"]
    rows = [
        (
            each.capability,
            each.pool,
            *(getattr(each, name) for name in counts),
            *map(duration, (each.median_ms, each.p95_ms)),
        )
        for each in figures
    ]
    print_table(["CAPABILITY", "POOL", *map(str.upper, counts), "MEDIAN", "P95"], rows, empty="")


def _print_instances(found: list[AgentInfo]) -> None:
    print_table(
        [
            "INSTANCE",
            "AGENT",
            "VERSION",
            "HEALTH",
            "STATE",
            "LOAD",
            "LATENCY",
            "ERRORS",
            "WEIGHT",
            "HEARTBEAT",
        ],
        [
            (
                *(a.id, a.agent, a.version, "healthy" if a.healthy else "unhealthy", a.state),
                f"{a.running}/{a.concurrency}",
                None if a.latency_ms is None else f"{a.latency_ms:.1f} ms",
                f"{a.error_rate:.0%}",
                None if a.weight is None else f"{a.weight:g}",
                ago(a.last_heartbeat),
            )
            for a in found
        ],
        empty="No live instance. Start one with `reach worker`.",
    )


@app.command()
def capabilities(
    prefix: Annotated[
        str, typer.Argument(metavar="PREFIX", help="Only names that start with this.", show_default=False)
    ] = "",
    url: Url = None,
    json: Json = False,
) -> None:
    """Show what can be asked for. Each has its description, schemas, aliases and use; --json has whole schemas."""
    from reach_mq.admin import overview

    found = with_fabric(url, lambda fabric: overview.capabilities(fabric, prefix))
    if json:
        return print_json(found)
    if not found:
        err.print("No capabilities yet. Start a worker with `reach worker`.")
    for c in found:
        out.print(f"{c.name}({_fields(c.input_schema)}) -> {_kind(c.output_schema)}", style="bold")
        use = f"{len(c.instances)} live, {c.queued} queued, {c.completed} run{', paused' if c.paused else ''}"
        for line in (c.description.partition("\n")[0], c.aliases and f"aliases: {', '.join(c.aliases)}", use):
            if line:
                out.print(f"    {line}")
    return None


def _fields(schema: dict[str, Any]) -> str:
    required = schema.get("required", [])
    specs = schema.get("properties", {}).items()
    return ", ".join(f"{name}{'' if name in required else '?'}: {_kind(spec)}" for name, spec in specs)


def _kind(spec: Any) -> str:
    if not isinstance(spec, dict):
        return "any"
    if "anyOf" in spec:
        return " | ".join(map(_kind, spec["anyOf"]))
    if spec.get("properties"):
        return f"{{{_fields(spec)}}}"
    return str(spec.get("type") or spec.get("$ref", "any").rpartition("/")[2])


@app.command()
def doctor(url: Url = None, json: Json = False) -> None:
    """Check broker, store, workers and queues. Names what is wrong and the fix; exit 1 on an error."""
    from reach_mq.admin.doctor import examine

    findings = with_fabric(url, examine)
    if json:
        print_json(findings)
    else:
        for finding in findings:
            style = {"ok": "green", "warning": "yellow", "error": "red"}[finding.level]
            out.print(f"{finding.level:<8}{finding.check}: {printable(finding.message)}", style=style)
            if finding.fix:
                out.print(f"        Fix: {printable(finding.fix)}")
    raise typer.Exit(int(any(finding.level == "error" for finding in findings)))

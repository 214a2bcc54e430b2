"""`reach check`: find the mistakes in manifests and workflows before they run."""

from __future__ import annotations

import asyncio
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reach_mq.cli.common import Json, err, out, print_json

if TYPE_CHECKING:
    from reach_mq.workflows.check import Check

app = typer.Typer()

Files = Annotated[
    list[str],
    typer.Argument(metavar="FILE", help="Manifests, workflows, and Python targets that they call."),
]
LiveUrl = Annotated[
    str | None, typer.Option("--url", help="Also know the capabilities on this broker.", show_default=False)
]
Mermaid = Annotated[bool, typer.Option("--mermaid", help="Draw each workflow as a Mermaid flowchart.")]


@app.command()
def check(files: Files, url: LiveUrl = None, mermaid: Mermaid = False, as_json: Json = False) -> None:
    """Find mistakes in manifests and workflows. Exit 1 on an error; no task runs."""
    from reach_mq.workflows.mermaid import flowchart

    found = _gather(files, url)
    problems = found.problems(knows_all=url is not None)
    errors = sum(problem.severity == "error" for problem in problems)
    charts = {document.name: flowchart(workflow) for document, workflow in found.workflows if mermaid}
    if as_json:
        report = {"ok": not errors, "problems": problems, "unknown_capabilities": found.unknown()}
        print_json(report | ({"mermaid": charts} if mermaid else {}))
    else:
        for problem in problems:
            (err if mermaid else out).print(
                str(problem), style="red" if problem.severity == "error" else "yellow"
            )
        if charts:
            out.print("\n\n".join(charts.values()))
        if url is None and (unknown := found.unknown()):
            err.print(
                f"No schemas to check against for {', '.join(unknown)}. Name their files too, or give --url."
            )
        err.print(f"{_count(errors, 'error')}, {_count(len(problems) - errors, 'warning')}.")
    raise typer.Exit(1 if errors else 0)


def _gather(files: list[str], url: str | None) -> Check:
    from reach_mq.cli.targets import DOCUMENTS, load_agents
    from reach_mq.worker.checks import check_schedules
    from reach_mq.workflows.check import Check

    found = Check()
    if url is not None:
        asyncio.run(found.add_fabric(url))  # first, because a file is newer than what runs
    for name in dict.fromkeys(files):
        if name.lower().endswith(DOCUMENTS):
            found.add_file(Path(name))
        else:
            check_schedules(agents := load_agents([name]))
            for agent in agents:
                found.add_agent(agent)
    return found


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'' if number == 1 else 's'}"

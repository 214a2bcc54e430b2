"""`reach router`, `reach router eval` and `reach ask`."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from reach_mq.cli.common import Json, Url, out, print_json, print_table
from reach_mq.protocol.errors import ConfigError

if TYPE_CHECKING:
    from reach_mq.semantic.evaluation import Report

app = typer.Typer()
router_app = typer.Typer(rich_markup_mode=None)
app.add_typer(router_app, name="router")

Model = Annotated[
    str | None,
    typer.Option(help="A name on the Hugging Face hub, or a folder. Default: Xenova/all-MiniLM-L6-v2."),
]
Threshold = Annotated[
    float | None,
    typer.Option(min=0, max=1, help="Refuse below this score. Default: calibrated from the catalogue."),
]

MEASURES = {
    "accuracy": "Nearest capability is right",
    "routed_right": "Routed right, with refusal",
    "out_of_scope_refused": "Out of scope and refused",
    "left_whole": "With splitting: single requests left whole",
    "exact_set": "With splitting: exact set of capabilities",
    "several_exact_set": "The same, messages of several requests only",
}
CONFUSIONS_SHOWN = 15


def _need_extra() -> None:
    try:
        import_module("reach_mq.semantic")
    except ModuleNotFoundError as error:
        raise ConfigError(str(error)) from None


@router_app.command("eval")
def evaluate_file(
    file: Annotated[Path, typer.Argument(help="JSON with `capabilities` and `cases`.")],
    model: Model = None,
    threshold: Threshold = None,
    json: Json = False,
    url: Url = None,
) -> None:
    """Score a catalogue on labelled cases. Needs no broker."""
    _need_extra()
    from reach_mq.semantic.evaluation import Suite, evaluate

    suite = Suite.read(file)
    report = evaluate(suite, suite.router(model, threshold))
    if json:
        print_json(report)
    else:
        _print_report(report)


def _print_report(report: Report) -> None:
    from reach_mq.semantic.evaluation import ENOUGH_EXAMPLES

    shares = ((label, getattr(report, name)) for name, label in MEASURES.items())
    rows = [(label, f"{share.percent}%", f"{share.right} of {share.of}") for label, share in shares if share]
    print_table(["Measure", "Share", "Cases"], rows, empty="No cases.")
    if report.confused:
        shown = report.confused[:CONFUSIONS_SHOWN]
        out.print(f"\nConfused most often ({len(shown)} of {len(report.confused)} pairs):")
        pairs = [(pair.expected, pair.got, pair.count, pair.example) for pair in shown]
        print_table(["Expected", "Got", "Cases", "For example"], pairs, empty="")
    if report.too_few_examples:
        out.print(f"\nToo few examples (give each at least {ENOUGH_EXAMPLES}):")
        print_table(["Capability", "Examples"], report.too_few_examples.items(), empty="")

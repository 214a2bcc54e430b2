"""`reach router`, `reach router eval` and `reach ask`."""

from __future__ import annotations

import asyncio
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reach_mq.cli import params as parsing
from reach_mq.cli.common import (
    AnyUrl,
    Json,
    LogFormat,
    LogFormatOption,
    LogLevel,
    LogLevelOption,
    Url,
    err,
    exit_code,
    out,
    print_json,
    print_reply,
    print_table,
    run,
)
from reach_mq.cli.produce import Meta, Pairs, Params, Priority, TraceId
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.messages import TaskError
from reach_mq.protocol.names import ROUTE

if TYPE_CHECKING:
    from reach_mq.client.client import Client
    from reach_mq.protocol.messages import Reply, Route
    from reach_mq.semantic.evaluation import Report

app = typer.Typer()
router_app = typer.Typer(rich_markup_mode=None, subcommand_metavar="[eval FILE]")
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


@app.command()
def ask(
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The request, in plain words.")],
    pairs: Pairs = None,
    params: Params = None,
    split: Annotated[bool, typer.Option("--split", help="The text may hold several requests.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Show the routes, and call nothing.")] = False,
    timeout: Annotated[float, typer.Option(min=0, help="Seconds for the router, and for each call.")] = 300,
    priority: Priority = 4,
    key: Annotated[str | None, typer.Option(help="The idempotency key of each call.")] = None,
    trace_id: TraceId = None,
    meta: Meta = None,
    url: AnyUrl = None,
    json: Json = False,
) -> None:
    """Call the capabilities that fit a text. Needs a running `reach router`."""
    from reach_mq.client.client import Client

    given, texts = parsing.from_option(params), parsing.split_pairs(pairs or [])
    carried = parsing.meta_from(meta)

    async def work() -> int:
        async with Client(url) as client:
            if dry_run:
                return _print_routes(await client.route(text, split=split, timeout=timeout), json)
            replies = await client.ask(
                text,
                given | await _typed(texts, client),
                split=split,
                timeout=timeout,
                priority=priority,
                idempotency_key=key,
                trace_id=trace_id,
                meta=carried,
            )
            return _print_replies(replies, json)

    raise typer.Exit(run(work()))


async def _typed(texts: dict[str, str], client: Client) -> dict[str, Any]:
    """Nobody knows yet who will get them, so each value is typed by all who might."""
    if not texts:
        return {}
    schemas = [each.input_schema for each in await client.discover() if each.text_param]
    specs = {key: {"anyOf": [schema.get("properties", {}).get(key) for schema in schemas]} for key in texts}
    shared = {name: spec for schema in schemas for name, spec in schema.get("$defs", {}).items()}
    return parsing.typed(texts, {"properties": specs, "$defs": shared})


def _print_routes(routes: list[Route], json: bool) -> int:
    if json:
        print_json(routes)
    else:
        rows = [(route.capability, f"{route.score:.2f}", route.text) for route in routes]
        print_table(["Capability", "Score", "Text"], rows, empty="No capability fits this text.")
    return 0 if routes else 1


def _print_replies(replies: list[Reply], json: bool) -> int:
    if json:
        print_json(replies)
        return max((exit_code(TaskError(reply)) for reply in replies if not reply.ok), default=0)
    codes = []
    for reply in replies:
        if reply.capability != ROUTE:
            err.print(f"{reply.capability}:", style="bold")
        codes.append(print_reply(reply, json=False))
    return max(codes)


@router_app.callback(invoke_without_command=True)
def router(
    context: typer.Context,
    model: Model = None,
    threshold: Threshold = None,
    url: Url = None,
    log_format: LogFormatOption = LogFormat.AUTO,
    log_level: LogLevelOption = LogLevel.INFO,
) -> None:
    """Route texts to capabilities by meaning. Runs until SIGTERM or Ctrl-C."""
    if context.invoked_subcommand:
        # So that these mean the same before `eval` as after it.
        context.default_map = {"eval": {"model": model, "threshold": threshold}}
        return
    _need_extra()
    from reach_mq.cli import logs
    from reach_mq.client.client import Client
    from reach_mq.semantic.agent import router_agent
    from reach_mq.semantic.router import Router
    from reach_mq.worker.worker import Worker

    logs.configure(log_format, log_level)
    blank = Router([], model, threshold=threshold)

    async def serve() -> None:
        async with Client(url) as client:
            await Worker(router_agent(blank, client), url=url).run()

    asyncio.run(serve())


@router_app.command("eval")
def evaluate_file(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="JSON with `capabilities` and `cases`.")],
    model: Model = None,
    threshold: Threshold = None,
    json: Json = False,
    url: Annotated[str | None, typer.Option(help="Ignored: no broker is needed.")] = None,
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

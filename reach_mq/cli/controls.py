"""Changing the fabric while it runs: `reach weight`, `alias`, `pause` and `resume`."""

from __future__ import annotations

from typing import Annotated

import typer

from reach_mq.cli.common import Json, Url, err, print_json, print_table, with_link
from reach_mq.protocol.errors import ConfigError

app = typer.Typer()
Capability = Annotated[str, typer.Argument(metavar="CAP", help="A capability, or an alias of one.")]


@app.command()
def weight(
    pool: Annotated[str, typer.Argument(metavar="POOL", help="name@version. It need not be running yet.")],
    value: Annotated[
        float | None, typer.Argument(metavar="N", help="The weight. 0 leaves it directed tasks only.")
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Return to the agent's own weight, if any.")] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Set a pool's weight, and print the resulting shares."""
    from reach_mq.admin.controls import set_weight

    if clear == (value is not None):
        raise ConfigError("Give a weight or --clear, as in `reach weight summarizer@2.0 10`.")
    shares = with_link(url, lambda link: set_weight(link, pool, value))
    if json:
        return print_json(shares)
    return print_table(
        ["CAPABILITY", "POOL", "WEIGHT", "SHARE"],
        [
            (
                s.capability,
                s.pool,
                None if s.weight is None else f"{s.weight:g}",
                "by load" if s.share is None else f"{s.share:.1%}",
            )
            for s in shares
        ],
        empty=f"Saved. `{pool}` has no live instance, so it takes effect when one starts.",
    )


@app.command()
def alias(
    name: Annotated[str, typer.Argument(metavar="NAME", help="The other name.")],
    capability: Annotated[str | None, typer.Argument(metavar="CAP", help="What it stands for.")] = None,
    clear: Annotated[
        bool, typer.Option("--clear", help="Free an alias, or a retired capability's name.")
    ] = False,
    url: Url = None,
) -> None:
    """Give a capability another name."""
    from reach_mq.admin.controls import clear_name, set_alias

    if clear == (capability is not None):
        raise ConfigError("Give a capability or --clear, as in `reach alias tldr text.summarize`.")
    with_link(url, lambda link: set_alias(link, name, capability) if capability else clear_name(link, name))
    err.print(f"`{name}` is free." if clear else f"`{name}` now means `{capability}`.")


@app.command()
def pause(capability: Capability, url: Url = None) -> None:
    """Stop all workers from starting tasks of a capability. New tasks queue."""
    from reach_mq.admin.controls import set_paused

    name = with_link(url, lambda link: set_paused(link, capability, True))
    err.print(f"`{name}` is paused until `reach resume {name}`.")


@app.command()
def resume(capability: Capability, url: Url = None) -> None:
    """Let workers take a paused capability's tasks again."""
    from reach_mq.admin.controls import set_paused

    err.print(f"`{with_link(url, lambda link: set_paused(link, capability, False))}` is running.")

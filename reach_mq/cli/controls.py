"""Changing the fabric while it runs: `reach weight`, `alias`, `pause` and `resume`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

import typer

from reach_mq.cli.common import Json, Url, err, print_json, print_table, with_fabric
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.names import in_pool

if TYPE_CHECKING:
    from reach_mq.admin.controls import Share, Standing
    from reach_mq.fabric.connection import FabricConnection

app = typer.Typer()
SHARE_COLUMNS = ["CAPABILITY", "POOL", "WEIGHT", "SHARE"]
Capability = Annotated[str, typer.Argument(metavar="CAP", help="A capability, or an alias of one.")]


@app.command()
def weight(
    pool: Annotated[
        str | None, typer.Argument(metavar="POOL", help="name@version. It need not be running yet.")
    ] = None,
    value: Annotated[
        float | None,
        typer.Argument(
            metavar="N",
            help="The weight, relative to those of the other pools; unset counts as 100. "
            "0 leaves it directed tasks only.",
        ),
    ] = None,
    clear: Annotated[bool, typer.Option("--clear", help="Return to the agent's own weight, if any.")] = False,
    url: Url = None,
    json: Json = False,
) -> None:
    """Set a pool's weight, or list the weights and shares.

    Without N or --clear it changes nothing, and lists every share and every saved weight.
    """
    if clear and (pool is None or value is not None):
        raise ConfigError("--clear takes a pool and no weight, as in `reach weight summarizer@2.0 --clear`.")
    if pool is not None and (clear or value is not None):
        with_fabric(url, lambda fabric: _set_weight(fabric, pool, value, json))
    else:
        with_fabric(url, lambda fabric: _list_weights(fabric, pool, json))


async def _set_weight(fabric: FabricConnection, pool: str, value: float | None, json: bool) -> None:
    from reach_mq.admin.controls import live_pools_hint, set_weight

    shares = await set_weight(fabric, pool, value)
    if json:
        print_json(shares)
    elif shares:
        print_table(SHARE_COLUMNS, map(_cells, shares), empty="")
    if shares:
        return
    absent = f"No traffic has moved: `{pool}` has no live instance.{live_pools_hint(fabric, pool)}"
    if value is None:
        err.print(f"{absent}\nIt has no saved weight now.", style="yellow")
    else:
        err.print(
            f"{absent}\nThe weight is saved, and takes effect when one starts. "
            f"If the name is a slip, run `reach weight {pool} --clear`.",
            style="yellow",
        )


async def _list_weights(fabric: FabricConnection, pool: str | None, json: bool) -> None:
    from reach_mq.admin.controls import live_pools_hint, standings

    found = await standings(fabric)
    if json:
        print_json(found)
    else:
        rows = [(*_cells(each), _number(each.saved)) for each in found]
        print_table([*SHARE_COLUMNS, "SAVED"], rows, empty="No live pools, and no saved weights.")
    if pool is not None:  # N may have been forgotten
        named = pool if "@" in pool else f"{pool}@VERSION"
        err.print(f"Nothing was changed. To set a weight, run `reach weight {named} N`.")
        if not any(each.capability and in_pool(pool, each.pool) for each in found):
            err.print(f"`{pool}` has no live instance.{live_pools_hint(fabric, pool)}", style="yellow")


def _cells(row: Share | Standing) -> tuple[str | None, ...]:
    share = "by load" if row.share is None else f"{row.share:.1%}"
    return row.capability, row.pool, _number(row.weight), share if row.capability else "not live"


def _number(weight: float | None) -> str | None:
    return None if weight is None else f"{weight:g}"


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
    with_fabric(
        url,
        lambda fabric: (
            clear_name(fabric, name) if capability is None else set_alias(fabric, name, capability)
        ),
    )
    err.print(f"`{name}` is free." if clear else f"`{name}` now means `{capability}`.")


@app.command()
def pause(capability: Capability, url: Url = None) -> None:
    """Stop all workers from starting tasks of a capability. New tasks queue."""
    from reach_mq.admin.controls import set_paused

    name = with_fabric(url, lambda fabric: set_paused(fabric, capability, True))
    err.print(f"`{name}` is paused until `reach resume {name}`.")


@app.command()
def resume(capability: Capability, url: Url = None) -> None:
    """Let workers take a paused capability's tasks again."""
    from reach_mq.admin.controls import set_paused

    err.print(f"`{with_fabric(url, lambda fabric: set_paused(fabric, capability, False))}` is running.")

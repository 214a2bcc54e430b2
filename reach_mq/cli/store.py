"""`reach store`."""

from __future__ import annotations

import typer

from reach_mq.cli.common import Url, err, with_fabric

app = typer.Typer()
group = typer.Typer(help="Look after the store.", no_args_is_help=True)
app.add_typer(group, name="store")


@group.command()
def upgrade(url: Url = None) -> None:
    """Create the store's tables, or bring them up to date.

    In a store that 0.1.0 made, this turns on the new features, and 0.1.0 then cannot use it.
    """
    from reach_mq.admin.upgrade import upgrade_store

    is_changed = with_fabric(url, upgrade_store, broker=False)
    err.print("The store is upgraded." if is_changed else "The store needs no upgrade.")

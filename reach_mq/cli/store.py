"""`reach store`."""

from __future__ import annotations

import typer

from reach_mq.cli.common import Url, err, with_fabric

app = typer.Typer()
group = typer.Typer(help="Look after the store.", no_args_is_help=True)
app.add_typer(group, name="store")


@group.command()
def upgrade(url: Url = None) -> None:
    """Turn on meta and files in a store that 0.1.0 made. 0.1.0 cannot use the store afterwards."""
    from reach_mq.admin.upgrade import upgrade_store

    err.print("The store is upgraded." if with_fabric(url, upgrade_store) else "The store needs no upgrade.")

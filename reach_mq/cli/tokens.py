"""`reach token`."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

import typer

from reach_mq.cli.common import Json, Url, ago, err, print_json, print_table, with_fabric
from reach_mq.cli.params import meta_from

app = typer.Typer()
group = typer.Typer(help="Give each team its own token for the gateway.", no_args_is_help=True)
app.add_typer(group, name="token")

Name = Annotated[str, typer.Argument(metavar="NAME", help="Whose it is, as in `billing`.")]


class Role(StrEnum):
    CALLER = "caller"
    VIEWER = "viewer"
    OPERATOR = "operator"


@group.command()
def create(
    name: Name,
    allow: Annotated[
        list[str] | None,
        typer.Option(
            metavar="PATTERN", help="What it may discover and call, as in 'text.*'. May be repeated."
        ),
    ] = None,
    signal: Annotated[
        list[str] | None,
        typer.Option(
            metavar="CAPABILITY:NAME", help="A wait that it may answer, in and below its own tasks."
        ),
    ] = None,
    signal_any: Annotated[
        list[str] | None,
        typer.Option(metavar="CAPABILITY:NAME", help="A wait that it may list and answer, in anyone's task."),
    ] = None,
    meta: Annotated[
        list[str] | None,
        typer.Option(metavar="KEY=VALUE", help="Set on each of its tasks, whatever it sends."),
    ] = None,
    role: Annotated[
        Role, typer.Option(help="A viewer reads the console, and an operator also acts there.")
    ] = Role.CALLER,
    url: Url = None,
    json: Json = False,
) -> None:
    """Make a token, and print it once."""
    from reach_mq.admin import tokens

    secret = with_fabric(
        url,
        lambda fabric: tokens.create(
            fabric,
            name,
            role=role.value,
            allow=allow or (),
            signal=signal or (),
            signal_any=signal_any or (),
            meta=meta_from(meta),
        ),
        broker=False,
    )
    if json:
        print_json({"name": name, "role": role.value, "token": secret})
    else:
        print(secret, flush=True)  # alone on stdout, for `$(...)`
        err.print(f"This is the {role.value} `{name}`. It is not shown again.")
    if role is Role.CALLER and not (allow or signal_any):
        err.print("It has no --allow, so it can call nothing.", style="yellow")


@group.command("list")
def list_tokens(url: Url = None, json: Json = False) -> None:
    """Show the tokens, and what each may do."""
    from reach_mq.admin import tokens

    found = with_fabric(url, tokens.listed, broker=False)
    if json:
        return print_json(found)
    rows = []
    for token in found:
        lists = token.allow, token.signal, token.signal_any, list(map("=".join, token.meta.items()))
        cells = [", ".join(each) or None for each in lists]
        rows.append((token.name, token.role, *cells, ago(token.created_at)))
    columns = ["NAME", "ROLE", "ALLOW", "SIGNAL", "SIGNAL ANY", "META", "CREATED"]
    return print_table(columns, rows, empty="No tokens. Make one with `reach token create NAME`.")


@group.command()
def revoke(name: Name, url: Url = None) -> None:
    """Refuse a token from now on. Its tasks run on."""
    from reach_mq.admin import tokens

    with_fabric(url, lambda fabric: tokens.revoke(fabric, name), broker=False)
    err.print(f"`{name}` is revoked. Every gateway refuses it within 5 s.")

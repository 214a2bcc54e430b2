"""`reach usage`."""

from __future__ import annotations

from enum import StrEnum
from typing import Annotated

import typer

from reach_mq.cli.common import Json, Url, err, out, print_json, print_table, with_fabric

app = typer.Typer()


class By(StrEnum):
    TENANT = "tenant"
    CAPABILITY = "capability"
    BUDGET = "budget"


@app.command()
def usage(
    by: Annotated[By, typer.Option(help="What to add it up by.")] = By.BUDGET,
    since: Annotated[
        str, typer.Option(metavar="AGE", help="How far back: seconds, or as in 10m, 2h, 1d, 4w.")
    ] = "1d",
    budget: Annotated[str | None, typer.Option(metavar="NAME", help="Only this budget.")] = None,
    url: Url = None,
    json: Json = False,
) -> None:
    """Show what has been spent from budgets."""
    from reach_mq.admin import accounts
    from reach_mq.history.usage import amounts_in_words

    found = with_fabric(url, lambda fabric: accounts.report(fabric, by.value, since, budget), broker=False)
    if json:
        return print_json(found)
    out.print(f"From {found.since:%Y-%m-%d %H:%M:%S} to {found.until:%Y-%m-%d %H:%M:%S} UTC")
    if found.note:
        err.print(found.note, style="yellow")
    rows = [[each.name, each.budget, amounts_in_words(each.amounts)] for each in found.accounts]
    first = 1 if by is By.BUDGET else 0  # or the budget would stand twice
    return print_table(
        [by.upper(), "BUDGET", "USED"][first:],
        [row[first:] for row in rows],
        empty="Nothing was spent in that time.",
    )

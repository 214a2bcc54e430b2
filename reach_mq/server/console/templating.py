"""The templates, and how values are written in them."""

from __future__ import annotations

import secrets
import time
from datetime import UTC, datetime
from typing import Any
from urllib.parse import urlencode

import jinja2
from markupsafe import Markup, escape
from pydantic_core import to_json

from reach_mq.history.index import SHORT_ID
from reach_mq.history.traces import duration
from reach_mq.history.usage import amounts_in_words, usage_in_words

MAX_SHOWN = 50_000  # characters of one value


def url(page: str, **query: Any) -> str:
    """Ids go into the query, since a producer may put anything in one."""
    given = {name: value for name, value in query.items() if value not in (None, "")}
    return f"/console/{page}?{urlencode(given)}".removesuffix("?")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def _ago(moment: datetime | float) -> Markup:
    moment = moment if isinstance(moment, datetime) else datetime.fromtimestamp(moment, UTC)
    seconds = max(0, time.time() - moment.timestamp())
    units = ((86400, "d"), (3600, "h"), (60, "min"))
    size, unit = next((each for each in units if seconds >= each[0]), (1, "s"))
    return Markup('<time title="{}">{:.0f} {} ago</time>').format(_stamp(moment), seconds // size, unit)


def _stamp(moment: datetime) -> str:
    return f"{moment.astimezone(UTC):%Y-%m-%d %H:%M:%S} UTC"


def _pretty(value: Any) -> str:
    text = value if isinstance(value, str) else to_json(value, indent=2).decode()
    return (
        text
        if len(text) <= MAX_SHOWN
        else f"{text[:MAX_SHOWN]}\n… and {len(text) - MAX_SHOWN:,} more characters"
    )


def _prose(text: str) -> Markup:
    """Messages put names between backticks. One that has no partner, as after a cut, stays as it is."""
    pieces = text.split("`")
    if len(pieces) % 2 == 0:
        pieces[-2:] = ["`".join(pieces[-2:])]
    return Markup().join(
        Markup("<code>{}</code>").format(p) if i % 2 else escape(p) for i, p in enumerate(pieces)
    )


def _percent(share: float) -> str:
    return "<0.1%" if 0 < share < 0.001 else f"{share:.1%}".replace(".0%", "%")


def _short_id(task_id: str) -> str:
    return task_id if len(task_id) <= SHORT_ID + 2 else "…" + task_id[-SHORT_ID:]


templates = jinja2.Environment(
    loader=jinja2.PackageLoader(__package__),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals.update(url=url, new_nonce=lambda: secrets.token_hex(16))
templates.filters.update(
    ago=_ago,
    amounts=amounts_in_words,
    counted=counted,
    duration=duration,
    number="{:,.0f}".format,
    percent=_percent,
    pretty=_pretty,
    prose=_prose,
    short_id=_short_id,
    stamp=_stamp,
    usage=usage_in_words,
)

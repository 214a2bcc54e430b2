"""Finding the requests in one message: cut it wherever one might end, then regroup the clauses."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

from reach_mq.semantic.classifier import CJK

MAX_CUTS = 11  # every run of clauses is scored, so the work is quadratic in this
PART_COST = 0.85  # in typical scores: what one more part must add to be worth it
WEAK_COST = 0.2  # on top, where only a comma or the next word suggests a cut
LEAST_WORDS = 3  # on either side of a cut that has no mark
LEAST_CHARACTERS = 4  # the same, in Chinese

_JOINER = (
    r"\b(?:and|also|plus|then|but|as well as|by the way)\b"
    r"|然后|另外|还有|顺便|并且|而且|以及|同时|此外|接着|然後|還有|順便|並且|同時|接著"
)
_MARK = rf"[,.;!?](?=\s|[{CJK}])|[，。；！？\n]|(?<=[{CJK}])[\s,.;!?]"
_GAP = re.compile(rf"(?:{_MARK}|{_JOINER})(?:[\s,.;!?，。；！？]|{_JOINER})*", re.IGNORECASE)
_OPENER = re.compile(
    r"(?:i|my|what|how|when|where|why|who|which|can|could|would|will|is|are|do|does|please|tell)\b",
    re.IGNORECASE,
)
_CHINESE_OPENER = re.compile(rf"(?<=[{CJK}])(?:[并並再请請]|[帮幫]我|我[想要])")


class Cut(NamedTuple):
    """The gap between two clauses."""

    start: int
    end: int
    cost: float = 0.0


class Span(NamedTuple):
    start: int
    end: int


def _cuts(text: str) -> list[Cut]:
    """The likeliest gaps in order, between an empty one at either end of the text."""
    first, last = Cut(0, 0), Cut(len(text), len(text))
    marked = [
        Cut(*gap.span(), cost=WEAK_COST if gap.group().strip() in ("", ",", "，") else 0)
        for gap in _GAP.finditer(text)
        if gap.start() > 0 and gap.end() < len(text)
    ]
    unmarked = [
        cut
        for left, right in pairwise([first, *marked, last])
        for cut in _unmarked(text, left.end, right.start)
    ]
    likeliest = sorted([*marked, *unmarked], key=lambda cut: cut.cost)[:MAX_CUTS]
    return [first, *sorted(likeliest), last]


def _unmarked(text: str, start: int, end: int) -> Iterator[Cut]:
    words = list(re.compile(r"\S+").finditer(text, start, end))
    for at in range(LEAST_WORDS, len(words) - LEAST_WORDS + 1):
        if _OPENER.match(words[at].group()):
            yield Cut(words[at - 1].end(), words[at].start(), WEAK_COST)
    for opener in _CHINESE_OPENER.finditer(text, start + LEAST_CHARACTERS, end):
        if end - opener.start() >= LEAST_CHARACTERS:
            yield Cut(opener.start(), opener.start(), WEAK_COST)


def split(text: str, rate: Callable[[Sequence[Span]], Sequence[float | None]]) -> list[Span]:
    """The parts of `text` that are worth the most together, in order.

    `rate` says what each span is worth in typical scores, or None if it is no request by itself.
    """
    cuts = _cuts(text)
    runs = list(combinations(range(len(cuts)), 2))
    spans = [Span(cuts[left].end, cuts[right].start) for left, right in runs]
    # For each cut, the best way to group all clauses before it.
    best: dict[int, tuple[float, list[Span]]] = {0: (0.0, [])}
    for (left, right), span, worth in zip(runs, spans, rate(spans), strict=True):
        if worth is None or left not in best:
            continue
        total, parts = best[left]
        total += worth - PART_COST - cuts[left].cost
        if right not in best or total > best[right][0]:
            best[right] = total, [*parts, span]
    return best[len(cuts) - 1][1] if len(cuts) - 1 in best else [Span(0, len(text))]

"""Scoring a catalogue on labelled cases."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, Field, ValidationError

from reach_mq.protocol.errors import ConfigError, did_you_mean
from reach_mq.semantic.catalogue import Entry, first_problem
from reach_mq.semantic.router import Router

ENOUGH_EXAMPLES = 5


class Case(BaseModel):
    text: str
    expect: Annotated[set[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)]


class Suite(BaseModel):
    capabilities: list[Entry] = Field(min_length=1)
    cases: list[Case] = Field(min_length=1)

    @classmethod
    def read(cls, path: Path) -> Suite:
        try:
            suite = cls.model_validate(json.loads(path.read_bytes()))
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        except ValidationError as error:
            raise ConfigError(f"{path}: {first_problem(error)}") from None
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{path} is not JSON in UTF-8: {error}") from None
        names = {entry.name for entry in suite.capabilities}
        for at, case in enumerate(suite.cases):
            if unknown := min(case.expect - names, default=None):
                raise ConfigError(
                    f"{path}: cases[{at}] expects `{unknown}`, which is not among the capabilities."
                    + did_you_mean(unknown, names)
                )
        return suite

    def router(self, model: str | None = None, threshold: float | None = None) -> Router:
        return Router([entry.model_dump() for entry in self.capabilities], model, threshold=threshold)


class Share(BaseModel):
    right: int
    of: int
    percent: float


class Confusion(BaseModel):
    expected: str
    got: str
    count: int
    example: str


class Report(BaseModel):
    """A share is None when no case is of its kind."""

    accuracy: Share | None
    routed_right: Share | None
    out_of_scope_refused: Share | None
    left_whole: Share | None
    exact_set: Share | None
    several_exact_set: Share | None
    confused: list[Confusion]
    too_few_examples: dict[str, int]


def evaluate(suite: Suite, router: Router) -> Report:
    def chosen(case: Case, *, split: bool = False, refuse: bool = True) -> set[str]:
        return {route.capability for route in router.route(case.text, split, refuse)}

    single = [case for case in suite.cases if len(case.expect) == 1]
    nearest = [(case, chosen(case, refuse=False)) for case in single]
    parts = [(case, chosen(case, split=True)) for case in suite.cases if case.expect]
    counts = {entry.name: len(set(filter(str.strip, entry.examples or ()))) for entry in suite.capabilities}
    return Report(
        accuracy=_share(got == case.expect for case, got in nearest),
        routed_right=_share(chosen(case) == case.expect for case in single),
        out_of_scope_refused=_share(not chosen(case) for case in suite.cases if not case.expect),
        left_whole=_share(len(got) <= 1 for case, got in parts if len(case.expect) == 1),
        exact_set=_share(got == case.expect for case, got in parts),
        several_exact_set=_share(got == case.expect for case, got in parts if len(case.expect) > 1),
        confused=_confusions(nearest),
        too_few_examples={name: count for name, count in counts.items() if count < ENOUGH_EXAMPLES},
    )


def _share(outcomes: Iterable[bool]) -> Share | None:
    tally = Counter(outcomes)
    right, total = tally[True], tally.total()
    return Share(right=right, of=total, percent=round(100 * right / total, 1)) if total else None


def _confusions(answers: Iterable[tuple[Case, set[str]]]) -> list[Confusion]:
    texts: dict[tuple[str, str], list[str]] = {}
    for case, got in answers:
        if got and got != case.expect:
            texts.setdefault((min(case.expect), min(got)), []).append(case.text)
    return [
        Confusion(expected=expected, got=got, count=len(wrong), example=wrong[0])
        for (expected, got), wrong in sorted(texts.items(), key=lambda item: -len(item[1]))
    ]

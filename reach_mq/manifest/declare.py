"""Declares on an agent what a manifest or a workflow says of groups, budgets and schedules."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from reach_mq.agents.agent import Agent, handlers
from reach_mq.agents.budget import Budget
from reach_mq.agents.group_by import check_group_by
from reach_mq.agents.handler import Handler
from reach_mq.agents.policy import Policy
from reach_mq.manifest.document import Document, Finding
from reach_mq.manifest.function import Function
from reach_mq.manifest.offer import Offer
from reach_mq.manifest.reader import Location, spelling
from reach_mq.manifest.sharing import Budgets, Spend, Timetable
from reach_mq.manifest.spending import Meter
from reach_mq.protocol.errors import ConfigError, ReachError, did_you_mean
from reach_mq.protocol.schedule import Timing


def check_grouping(document: Document, at: Location, name: str, offer: Offer, function: Function) -> None:
    """The agent would refuse the same, but could not say on which line."""
    if not offer.group_by:
        if offer.per_group:
            message = "`per_group` needs a `group_by`, such as `conversation_id` or `meta.tenant`."
            raise document.refusal([Finding(written_at(document, at, "per_group"), message)])
        return
    schema = offer.input_schema or Handler(name, function, Policy()).description.input_schema
    with document.blame(*written_at(document, at, "group_by")):
        check_group_by(name, offer.group_by, schema or {})


def add_budgets(agent: Agent, document: Document, written: Budgets, offers: Mapping[Location, Offer]) -> None:
    """`offers` are in the order of the agent's handlers."""
    budgets = {name: _budget(document, name, limits) for name, limits in written.items()}
    spends = []
    for (at, offer), handler in zip(offers.items(), handlers(agent).values(), strict=True):
        if spend := offer.spend:
            place = written_at(document, at, "spend")
            if findings := list(_spend_errors(place, spend, written, budgets, handler.policy)):
                raise document.refusal(findings)
            handler.meter = Meter(budgets[spend.budget], spend, handler.policy.durable)
            spends.append(spend)
    if findings := list(_idle_limits(written, spends)):
        raise document.refusal(findings)


def written_at(document: Document, at: Location, key: str) -> Location:
    """An item of `capabilities` may have the key from beside that list."""
    is_inherited = (*at, key) not in document.positions and (key,) in document.positions
    return (key,) if is_inherited else (*at, key)


def _budget(document: Document, name: str, limits: dict[str, str | None]) -> Budget:
    for unit, limit in limits.items():
        with document.blame("budgets", name, unit):
            Budget(name, **{unit: limit or "1/s"})  # so the name of a unit with no limit is checked too
    with document.blame("budgets", name):
        return Budget(name, **limits)


def _spend_errors(
    at: Location, spend: Spend, written: Budgets, budgets: dict[str, Budget], policy: Policy
) -> Iterator[Finding]:
    name = spend.budget
    if name not in budgets:
        hint = (
            did_you_mean(name.lower(), budgets)
            or f" Declare it: `budgets: {{{name}: {{requests: 600/min}}}}`."
        )
        yield Finding((*at, "budget"), f"This file has no budget `{name}`.{hint}")
        return
    units = {"requests", *written[name]}
    for key, named in (("estimate", spend.estimate), ("settle", spend.settle)):
        for unit in named.keys() - units:
            hint = did_you_mean(unit, units) or f" Give it a limit there, or `{unit}: null` to only count it."
            yield Finding((*at, key, unit), f"The budget `{name}` has no unit `{unit}`.{hint}")
    for unit, limit in budgets[name]._quota.limits.items():
        if (amount := spend.estimate.get(unit, int(unit == "requests"))) > limit.amount:
            message = f"An estimate of {amount:,.15g} {unit} can never fit {written[name][unit]}."
            yield Finding((*at, "estimate", unit), f"{message} Lower it, or raise the limit or its period.")
    if spend.settle and policy.durable:
        message = (
            "What is durable spends its estimate once, as it starts, and cannot `settle`. "
            "Remove that here, and spend in the capabilities or the steps that it calls."
        )
        yield Finding((*at, "settle"), message)


def _idle_limits(written: Budgets, spends: list[Spend]) -> Iterator[Finding]:
    """A limit on which nothing spends would look as if it held."""
    for name, limits in written.items():
        own = [spend for spend in spends if spend.budget == name]
        if not own:
            message = f"Nothing spends on `{name}`. Give a capability `spend: {name}`, or remove the budget."
            yield Finding(("budgets", name), message)
            continue
        used = {"requests"}.union(*({*spend.estimate, *spend.settle} for spend in own))
        for unit in limits.keys() - used:
            hint = did_you_mean(unit, used) or " Give `spend` an `estimate` of it, which may be 0."
            yield Finding(("budgets", name, unit), f"Nothing spends `{unit}` of `{name}`.{hint}")


def add_schedules(agent: Agent, document: Document, timetables: list[Timetable]) -> None:
    own = {name: each for each in handlers(agent).values() for name in (each.name, *each.aliases)}
    for index, timetable in enumerate(timetables):
        at = ("schedules", index)
        with document.blame(*at):
            capability = timetable.capability or _only_capability(agent)
        with document.blame(*at, "timezone"):
            Timing.of("@daily", None, timetable.timezone)
        with document.blame(*at, "cron" if timetable.every is None else "every"):
            Timing.of(timetable.cron, timetable.every, timetable.timezone)
        with document.blame(*at, "params"):
            params = _fitted(timetable.params, own[capability]) if capability in own else timetable.params
        with document.blame(*at):
            agent.schedule(capability, params, **timetable.model_dump(exclude={"capability", "params"}))


def _only_capability(agent: Agent) -> str:
    first, *others = handlers(agent)
    if others:
        raise ConfigError(f"This file has several capabilities. Name one, as in `capability: {first}`.")
    return first


def _fitted(written: dict[str, Any], handler: Handler) -> dict[str, Any]:
    """Where the capability takes text, an unquoted `1.10` or `42` is the word."""
    fields = (handler.description.input_schema or {}).get("properties", {})
    texts = {
        name for name, field in fields.items() if isinstance(field, dict) and field.get("type") == "string"
    }
    params = {name: spelling(value) if name in texts else value for name, value in written.items()}
    try:
        handler.bind(params)
    except ReachError as error:
        raise ConfigError(f"This schedule of `{handler.name}` could never run. {error.message}") from None
    return params

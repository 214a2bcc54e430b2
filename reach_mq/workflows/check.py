"""Checks files, each alone and then against the capabilities that are known."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from difflib import get_close_matches
from itertools import chain, islice, pairwise
from pathlib import Path

from reach_mq.agents.agent import Agent, handlers, schedules
from reach_mq.client.client import Client
from reach_mq.manifest.build import outline_agent
from reach_mq.manifest.declare import written_at
from reach_mq.manifest.document import MAX_PROBLEMS, Document, Finding, InvalidFile, Problem
from reach_mq.manifest.offer import Offer
from reach_mq.manifest.paths import show
from reach_mq.manifest.reader import Location
from reach_mq.manifest.schemas import misfit
from reach_mq.manifest.sharing import Budgets
from reach_mq.protocol.errors import did_you_mean
from reach_mq.protocol.names import is_pattern, matches
from reach_mq.protocol.schedule import Schedule
from reach_mq.workflows import structure
from reach_mq.workflows.files import read_definition
from reach_mq.workflows.fit import UNKNOWN, Fit, Signature
from reach_mq.workflows.model import Workflow
from reach_mq.workflows.run import workflow_agent
from reach_mq.workflows.shapes import NoSuchField, Shape


@dataclass
class Check:
    known: dict[str, Signature] = field(default_factory=dict)
    workflows: list[tuple[Document, Workflow]] = field(default_factory=list)
    scheduled: list[tuple[Document, Location, Schedule]] = field(default_factory=list)
    refused: list[Problem] = field(default_factory=list)

    def add_agent(self, agent: Agent) -> None:
        for handler in handlers(agent).values():
            signature = Signature(handler.description.input_schema, handler.description.output_schema)
            self.known.update(dict.fromkeys((handler.name, *handler.aliases), signature))

    async def add_fabric(self, url: str) -> None:
        async with Client(url) as client:
            for capability in await client.discover():
                signature = Signature(capability.input_schema, capability.output_schema)
                self.known.update(dict.fromkeys((capability.name, *capability.aliases), signature))

    def add_file(self, path: Path) -> None:
        try:
            document = Document.read(path)
            definition = read_definition(document)
            if isinstance(definition, Workflow):
                with document.blame():
                    agent = workflow_agent(definition, document)
                self.workflows.append((document, definition))
            else:
                agent = outline_agent(definition, document)
            self.add_agent(agent)
            offers = {(): definition} if isinstance(definition, Workflow) else definition.entries()
            for at, offer in offers.items():
                findings = _of_settle(written_at(document, at, "spend"), offer, definition.budgets)
                self.refused += map(document.place, findings)
            for index, schedule in enumerate(schedules(agent)):
                self.scheduled.append((document, ("schedules", index), schedule))
        except InvalidFile as error:
            self.refused += error.problems

    def problems(self, *, knows_all: bool = False) -> list[Problem]:
        """With `knows_all`, a capability that is not known is an error."""
        problems = list(self.refused)
        for document, workflow in self.workflows:
            findings = chain(
                self._loop(workflow),
                Fit(workflow, self.known).findings(),
                self._unknown_callees(workflow.callees(), self.known.keys() - {workflow.workflow}, knows_all),
                structure.warnings(workflow),
            )
            placed = map(document.place, islice(findings, MAX_PROBLEMS))
            problems += sorted(dict.fromkeys(placed), key=lambda problem: problem.line or 0)
        for document, at, schedule in self.scheduled:
            problems += map(document.place, self._of_schedule(at, schedule, knows_all))
        return problems

    def unknown(self) -> list[str]:
        """The capabilities that are called but not known, so that mappings to and from them go unchecked."""
        called = {name for _, workflow in self.workflows for _, name in workflow.callees()}
        called |= {schedule.capability for *_, schedule in self.scheduled}
        return sorted(called - self.known.keys())

    def _of_schedule(self, at: Location, schedule: Schedule, knows_all: bool) -> Iterator[Finding]:
        name = schedule.capability
        yield from self._unknown_callees([((*at, "capability"), name)], set(self.known), knows_all)
        schema = self.known.get(name, UNKNOWN).input_schema
        if schema and (why := misfit(schedule.params, schema, schema)):
            yield Finding((*at, "params"), f"`{name}` cannot take these params: {why}.")

    def _unknown_callees(
        self, callees: Iterable[tuple[Location, str]], others: set[str], knows_all: bool
    ) -> Iterator[Finding]:
        for at, name in callees:
            if name in others or (is_pattern(name) and any(matches(name, other) for other in others)):
                continue
            # Where not all is known, only a very close name suggests a slip.
            hint = did_you_mean(name, others if knows_all else get_close_matches(name, others, cutoff=0.85))
            if knows_all or hint:
                message = (
                    f"No known capability is named `{name}`.{hint or ' Start its worker, or name its file.'}"
                )
                yield Finding(at, message, "error" if knows_all else "warning")

    def _loop(self, workflow: Workflow) -> Iterator[Finding]:
        calls = {one.workflow: frozenset(node.route_key for node in one.nodes) for _, one in self.workflows}
        loop = structure.find_cycle(calls)
        for index, node in enumerate(workflow.nodes):
            if (workflow.workflow, node.route_key) in pairwise(loop):
                message = f"These workflows call each other: {' → '.join(loop)}. Remove one of the calls."
                yield Finding(("nodes", index, "route_key"), message)


def _of_settle(at: Location, offer: Offer, budgets: Budgets) -> Iterator[Finding]:
    if not (spend := offer.spend):
        return
    result = Shape.of(offer.output_schema)
    for unit, paths in spend.settle.items():
        if budgets.get(spend.budget, {}).get(unit) and unit not in ("requests", *spend.estimate):
            message = (
                f"`{unit}` has no `estimate`, so calls that start together can exceed its limit. Add one."
            )
            yield Finding((*at, "settle", unit), message, "warning")
        for path in paths:
            try:
                result.at(path)
            except NoSuchField as error:
                yield Finding((*at, "settle", unit), f"`{show(path)}` does not fit `output_schema`: {error}")

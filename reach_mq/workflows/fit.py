"""Mistakes that show when a workflow is held against the schemas of the capabilities that it calls."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from reach_mq.manifest.document import Finding, Severity
from reach_mq.manifest.paths import Steps, show
from reach_mq.manifest.reader import Location, spelling
from reach_mq.manifest.schemas import JsonSchema
from reach_mq.protocol.errors import did_you_mean
from reach_mq.workflows import plan
from reach_mq.workflows.model import WHOLE, Condition, Node, Source, Workflow
from reach_mq.workflows.shapes import ANYTHING, NoSuchField, Shape
from reach_mq.workflows.values import ORDERINGS, translate


class Signature(NamedTuple):
    input_schema: JsonSchema | None
    output_schema: JsonSchema | None


UNKNOWN = Signature(None, None)


@dataclass(frozen=True)
class Fit:
    """Checks a workflow whose structure has no errors."""

    workflow: Workflow
    known: Mapping[str, Signature]

    def findings(self) -> Iterator[Finding]:
        for owner, use in self.workflow.uses():
            try:
                self._shape(use.ref, owner)
            except NoSuchField as error:
                yield Finding(use.at, f"`{show(use.ref)}` does not fit the schema: {error}")
        for index, node in enumerate(self.workflow.nodes):
            for finding in self._of_node(node):
                yield Finding(("nodes", index, *finding.at), finding.message, finding.severity)

    def _shape(self, ref: Steps, node: Node | None) -> Shape:
        if ref[0] == "payload":
            return Shape.of(self.workflow.input_schema).at(ref[1:])
        if ref[0] != "item":
            return self._output(self.workflow.by_id[ref[0]]).at(ref[2:])
        items = self._source(node.for_each, None) if node and node.for_each else ANYTHING
        return items.at(("0", *ref[1:])) if items.types == {"array"} else ANYTHING

    def _output(self, node: Node) -> Shape:
        if node.awaited:
            return Shape.of(node.awaited.schema_)
        shape = Shape.of(self.known.get(node.route_key, UNKNOWN).output_schema)
        return shape.listed() if node.for_each else shape

    def _source(self, source: Source | Condition, node: Node | None) -> Shape:
        try:
            return self._shape(source.ref, node) if source.ref else ANYTHING
        except NoSuchField:
            return ANYTHING  # reported where the path is written

    def _of_node(self, node: Node) -> Iterator[Finding]:
        items = self._source(node.for_each, None) if node.for_each else ANYTHING
        if not items.may_fit(ANYTHING.listed()):
            yield Finding(("for_each",), f"`for_each` needs a list, and this is of type {items}.")
        for index, path in enumerate(node.mask):
            try:
                self._output(node).at(path, through_lists=True)
            except NoSuchField as error:
                yield Finding(("mask", index), f"`{show(path)}` hides nothing: {error}")
        for at, _, condition in node.tested():
            yield from _of_tests(at, condition, self._source(condition, node))
        yield from self._of_params(node)
        if undoing := plan.undoing(node):
            for finding in self._of_params(undoing):
                yield Finding(("undo", *finding.at), finding.message, finding.severity)

    def _sent(self, node: Node) -> dict[str, Shape] | None:
        """The params that `input_from` makes, or None if their names cannot be known."""
        shapes = {name: self._source(source, node) for name, source in node.inputs.items()}
        if WHOLE not in shapes or not (ref := node.inputs[WHOLE].ref):
            return shapes
        if shapes[WHOLE].types and "object" not in shapes[WHOLE].types:
            return {ref[-1]: shapes[WHOLE]}
        return shapes[WHOLE].fields if shapes[WHOLE].lists_all_fields else None

    def _of_params(self, node: Node) -> Iterator[Finding]:
        wanted = Shape.of(self.known.get(node.route_key, UNKNOWN).input_schema)
        sent = self._sent(node)
        for name in wanted.required:
            needs = f"`{node.route_key}` needs the parameter `{name}`"
            if sent is not None and name not in sent:
                yield Finding(("input_from",), f"{needs}. Give it in a mapping: `{name}: <path>`.")
            elif not _allowed(node, name):
                yield Finding(("allow_fields",), f"{needs}, which `allow_fields` drops.")
        fields = wanted.fields
        for name, shape in (sent or {}).items():
            at = ("input_from", name)
            if not _allowed(node, name):
                continue
            if name in fields:
                for why in _misfits(node, name, shape, fields[name]):
                    yield Finding(at, f"The parameter `{name}` of `{node.route_key}` {why}.")
            elif wanted.lists_all_fields:
                severity: Severity = "error" if wanted.refuses_other_fields else "warning"
                hint = did_you_mean(name, fields) or " Remove it, or leave it out of `allow_fields`."
                yield Finding(at, f"`{node.route_key}` has no parameter `{name}`.{hint}", severity)


def _allowed(node: Node, name: str) -> bool:
    return node.allow_fields is None or any(path[0] in (name, "*") for path in node.allow_fields)


def _misfits(node: Node, name: str, shape: Shape, wanted: Shape) -> Iterator[str]:
    words = node.transform.get(name, {})
    if not words and not shape.may_fit(wanted):
        yield f"is of type {wanted}, and gets {shape}"
    if node.allow_fields is not None and (name,) not in node.allow_fields:
        return  # only a part of the value is sent
    constants: list[Any] = []
    if (source := node.inputs.get(name)) and (source.has_default or not source.ref):
        constants.append(translate(source.default if source.ref else source.value, words))
    constants += ([word] if wanted.types == {"array"} else word for word in words.values())
    for constant in constants:
        if why := wanted.misfit(constant):
            yield f"cannot take what is written for it: {why}"


def _of_tests(at: Location, condition: Condition, shape: Shape) -> Iterator[Finding]:
    for test, operand in condition.tests.items():
        if test in ORDERINGS:
            if not shape.may_fit(Shape.of({"type": "string" if isinstance(operand, str) else "number"})):
                yield Finding((*at, test), f"A value of type {shape} cannot be compared with {operand!r}.")
        elif test != "exists":
            for word in operand if test in ("in", "not_in") else [operand]:
                if word is not None and (why := shape.misfit(word)) and shape.misfit(spelling(word)):
                    yield Finding((*at, test), f"`{show(condition.ref or ())}` is never this: {why}.")

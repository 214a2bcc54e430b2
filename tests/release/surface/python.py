"""The public modules' names, with their members and parameters."""

import ast
import dataclasses
import inspect
from enum import Enum
from importlib import import_module

from pydantic import BaseModel

from reach_mq import Client, ReachError
from tests.release.surface.values import field_facts, spell

MODULES = ("reach_mq", "reach_mq.testing", "reach_mq.semantic", "reach_mq.pydantic_ai")
PROTOCOLS = {"__enter__", "__exit__", "__aenter__", "__aexit__", "__iter__", "__aiter__", "__await__"}
# Programs are handed these and never make them, so their constructors are private.
HANDED_OUT = {"Context", "SyncContext", "Task", "SyncTask", "Call", "File", "FakeContext", "FakeSyncContext"}
HANDED_OUT |= {"Tool", "SyncTool"}
# These `**` parameters take the units of a budget, or the arguments of a tool, which users name.
UNITS = {"limits", "estimate", "arguments"}
# Where a method's `**options` end up, and the keywords that it keeps back.
FORWARDS = {
    "__init__": (ReachError.__init__, ()),
    "call": (Client.call, ()),
    "run": (Client.call, ()),
    "submit": (Client.submit, ()),
    "stream": (Client.stream, ()),
    "route": (Client.route, ()),
    "ask": (Client.call, ()),
    "map": (Client.call, ("idempotency_key",)),
}


def facts():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            describe = _class if inspect.isclass(value) else _function
            yield from describe(f"{module.__name__}.{name}", value)


def forwarded(method):
    target, kept = FORWARDS[method]
    parameters = inspect.signature(target).parameters.values()
    return [p.name for p in parameters if p.kind is p.KEYWORD_ONLY and p.name not in kept]


def _class(owner, cls):
    yield f"{owner}: class"
    for base in cls.__mro__[1:]:
        if base in (BaseModel, Exception, str) or any(_exports(m, base) for m in MODULES):
            yield f"{owner}: subclass of {base.__name__}"
    ours = [base for base in cls.__mro__ if base.__module__.startswith("reach_mq.")]
    if issubclass(cls, Enum):
        yield from (f"{owner}: {member.name} = {spell(member)}" for member in cls)
    elif issubclass(cls, BaseModel):
        for name, field in cls.model_fields.items():
            yield from field_facts(f"{owner}: field {name}", field)
    elif cls.__name__ not in HANDED_OUT:
        yield from _parameters(owner, cls.__init__, method=True)
    if dataclasses.is_dataclass(cls):
        public = (field for field in dataclasses.fields(cls) if not field.name.startswith("_"))
        yield from (f"{owner}: attribute {field.name}" for field in public)
    if any(base.__module__.startswith("pydantic_ai.") for base in cls.__mro__):
        return  # Its methods are for Pydantic AI, and change with that.
    names = {name for base in ours for name in vars(base)}
    assigned = {name for base in ours for name in _assigned(base)}
    for name in sorted(names | assigned):
        member = inspect.getattr_static(cls, name, None)
        if name in PROTOCOLS:
            yield f"{owner}: has {name}"
        elif name.startswith(("_", "model_")):
            continue
        elif inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield from _function(f"{owner}.{name}", getattr(cls, name), method=inspect.isfunction(member))
        elif name not in getattr(cls, "__members__", ()):
            yield f"{owner}: attribute {name}"


def _exports(module, cls):
    return cls.__name__ in import_module(module).__all__


def _assigned(cls):
    """Attributes that exist only on instances."""
    for node in ast.walk(ast.parse(inspect.getsource(cls))):
        match node:
            case ast.Attribute(value=ast.Name(id="self"), ctx=ast.Store()):
                yield node.attr


def _function(owner, function, method=False):
    yield f"{owner}: {'awaited' if inspect.iscoroutinefunction(function) else 'called'}"
    yield from _parameters(owner, function, method)


def _parameters(owner, function, method):
    for place, p in enumerate(list(inspect.signature(function).parameters.values())[method:], 1):
        if p.kind is p.VAR_KEYWORD and p.name in UNITS:
            yield f"{owner}: any keywords"
        elif p.kind is p.VAR_KEYWORD:
            yield from (f"{owner}: {name} by keyword" for name in forwarded(function.__name__))
        elif p.kind is p.VAR_POSITIONAL:
            yield f"{owner}: any number of arguments from position {place}"
        else:
            if p.kind is not p.KEYWORD_ONLY:
                yield f"{owner}: {p.name} at position {place}"
            if p.kind is not p.POSITIONAL_ONLY:
                yield f"{owner}: {p.name} by keyword"
            yield f"{owner}: {p.name} {'required' if p.default is p.empty else f'default {spell(p.default)}'}"

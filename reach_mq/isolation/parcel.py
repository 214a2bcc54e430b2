"""How a handler and its agent's lifespan get into a child process, which is a new interpreter.

They are pickled as they are in the worker. What a module holds goes by name, and the child imports that module.
What a script holds is copied, because running the script again would do all its work again.
"""

from __future__ import annotations

import importlib
import inspect
import io
import os
import pickle
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import cloudpickle
from pydantic import BaseModel
from pydantic_core import SchemaSerializer, SchemaValidator

from reach_mq.agents.agent import Agent
from reach_mq.agents.handler import Handler
from reach_mq.agents.lifespan import Lifespan
from reach_mq.protocol.errors import ConfigError

SCRIPTS = ("__main__", "__mp_main__")
FUNCTION_ATTRIBUTES = (
    *("__name__", "__qualname__", "__module__", "__doc__"),
    *("__defaults__", "__kwdefaults__", "__annotations__", "__dict__"),
)

#: A module's file, and its folders if it is a package.
ModuleLocation = tuple[str | None, list[str] | None]


@dataclass(frozen=True)
class Parcel:
    agent_name: str
    capability: str
    places: dict[str, ModuleLocation]
    first_imports: list[str]
    pickled: bytes

    @classmethod
    def pack(cls, agent: Agent, handler: Handler) -> Parcel:
        """Raises `ConfigError` if the handler needs something that cannot leave this process."""
        modules = _importable_modules()
        # The module that was imported outermost comes last in `sys.modules`. It may set up what the rest need.
        first_imports = _holders([agent], modules)[::-1]
        functions = [handler.function, inspect.unwrap(handler.function)]
        owners = [function.__self__ for function in functions if inspect.ismethod(function)]
        holders = _holders([agent, *functions, *owners], modules)
        file = io.BytesIO()
        try:
            with _script_by_value():
                _Packer(file, modules, holders).dump((handler, agent.lifespan))
        except Exception as error:
            raise ConfigError(
                f"`{handler.name}` is isolated, but it or its agent's lifespan uses something that cannot be "
                f"copied to another process ({type(error).__name__}: {error!s:.200}). Make that thing in the "
                "`lifespan`, or define it and the agent at the top level of a module that is not the running script."
            ) from None
        places = {name: _place(module) for name, module in modules.items()}
        return cls(agent.name, handler.name, places, first_imports, file.getvalue())

    def modules_by_folder(self) -> dict[str, list[str]]:
        """Where on the import path the worker has found each top-level module."""
        found: dict[str, list[str]] = {}
        for name, (file, folders) in self.places.items():
            if file and "." not in name:
                module = file if folders is None else os.path.dirname(file)
                found.setdefault(os.path.dirname(module), []).append(name)
        return found

    def unpack(self) -> tuple[Handler, Lifespan | None]:
        sys.meta_path.append(_WorkersModules(self.places))
        for name in self.first_imports:
            importlib.import_module(name)
        handler, lifespan = pickle.loads(self.pickled)
        return handler, lifespan


def _importable_modules() -> dict[str, ModuleType]:
    # A subclass of module may import something whenever it is looked at.
    return {
        name: module
        for name, module in list(sys.modules.items())
        if type(module) is ModuleType and vars(module).get("__name__") == name and name not in SCRIPTS
    }


def _place(module: ModuleType) -> ModuleLocation:
    folders = vars(module).get("__path__")
    # The folders of a namespace package are computed, from modules that may be gone.
    with suppress(Exception):
        return vars(module).get("__file__"), None if folders is None else list(folders)
    return None, []


def _holders(things: Iterable[object], modules: dict[str, ModuleType]) -> list[str]:
    """The modules that have one of `things` at their top level."""
    wanted = set(map(id, things))
    return [
        name
        for name, module in modules.items()
        if "__file__" in vars(module) and not wanted.isdisjoint(map(id, list(vars(module).values())))
    ]


@contextmanager
def _script_by_value() -> Iterator[None]:
    """cloudpickle knows a script as `__main__`, but in a process of `multiprocessing` it has another name."""
    script = sys.modules["__main__"]
    if script.__name__ == "__main__":
        yield
        return
    cloudpickle.register_pickle_by_value(script)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(script)


class _Packer(cloudpickle.Pickler):  # type: ignore[misc]
    """Copies less than cloudpickle would, so that a module's locks, clients and models are made by its import."""

    def __init__(self, file: io.BytesIO, modules: dict[str, ModuleType], holders: list[str]) -> None:
        super().__init__(file)
        self._cells: dict[int, _NewCell] = {}
        self._modules_by_globals = {
            id(vars(module)): name for name, module in modules.items() if "__file__" in vars(module)
        }
        self._names = {
            id(value): (module, name)
            for module in holders
            for name, value in vars(modules[module]).items()
            if not name.startswith("__") and not isinstance(value, ModuleType)
        }

    def reducer_override(self, thing: Any) -> Any:
        reduced = super().reducer_override(thing)
        if reduced is NotImplemented and issubclass(type(thing), type | FunctionType):
            return reduced  # it goes by its own name
        if name := self._names.get(id(thing)):
            return _look_up, name
        if type(thing) is FunctionType and (module := self._modules_by_globals.get(id(thing.__globals__))):
            # Functions that share a variable must share its cell, as with `nonlocal`.
            cells = tuple(self._cells.setdefault(id(cell), _NewCell()) for cell in thing.__closure__ or ())
            empty = module, thing.__code__, cells
            return _empty_function, empty, _state_of(thing), None, None, _fill_function
        if type(thing) in (SchemaValidator, SchemaSerializer):
            # A schema leads to its model, and that back to the schema. A shared one would be used half unpickled.
            kind, arguments = thing.__reduce__()
            return kind, _unshared(arguments)
        if reduced is not NotImplemented and isinstance(thing, type) and issubclass(thing, BaseModel):
            _drop_locals(reduced)
        return reduced


class _NewCell:
    """Arrives as an empty cell of a closure."""

    def __reduce__(self) -> tuple[Any, ...]:
        return CellType, ()


def _unshared(data: Any) -> Any:
    if type(data) is dict:
        return {key: _unshared(value) for key, value in data.items()}
    return type(data)(map(_unshared, data)) if type(data) in (list, tuple) else data


def _drop_locals(reduced_model: tuple[Any, ...]) -> None:
    """A model that was defined in a function keeps all of that function's variables, and needs them no more."""
    match reduced_model:
        case [_, _, [{"__pydantic_complete__": True} as attributes, _], *_]:
            attributes["__pydantic_parent_namespace__"] = None


def _look_up(module: str, name: str) -> Any:
    return getattr(importlib.import_module(module), name)


def _state_of(function: FunctionType) -> tuple[dict[str, Any], dict[int, Any]]:
    variables = {}
    for index, cell in enumerate(function.__closure__ or ()):
        with suppress(ValueError):  # the variable has no value yet
            variables[index] = cell.cell_contents
    return {name: getattr(function, name) for name in FUNCTION_ATTRIBUTES}, variables


def _empty_function(module: str, code: CodeType, cells: tuple[CellType, ...]) -> FunctionType:
    """An inner function, with the real globals of its module. It is filled later, since it may refer to itself."""
    return FunctionType(code, vars(importlib.import_module(module)), closure=cells)


def _fill_function(function: FunctionType, state: tuple[dict[str, Any], dict[int, Any]]) -> None:
    attributes, variables = state
    for name, value in attributes.items():
        setattr(function, name, value)
    for index, cell in enumerate(function.__closure__ or ()):
        if index in variables:
            cell.cell_contents = variables[index]


class _WorkersModules:
    """Finds the modules that the worker has loaded from outside the import path, as pytest does with tests."""

    def __init__(self, places: dict[str, ModuleLocation]) -> None:
        self._places = places

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        file, folders = self._places.get(name, (None, None))
        if file:
            return spec_from_file_location(name, file, submodule_search_locations=folders)
        if folders is None and not any(known.startswith(f"{name}.") for known in self._places):
            return None
        package = ModuleSpec(name, None, is_package=True)
        package.submodule_search_locations = folders or []
        return package

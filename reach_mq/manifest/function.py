"""Finds a manifest's `handler`, and holds it to the manifest's `input_schema`."""

from __future__ import annotations

import functools
import importlib
import inspect
import sys
from collections.abc import AsyncIterator, Callable, Iterator
from importlib.machinery import PathFinder
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from reach_mq.manifest.schemas import JsonSchema, with_defaults
from reach_mq.protocol.errors import ConfigError, did_you_mean

Function = Callable[..., Any]


def import_function(target: str, folder: Path) -> Function:
    module_name, _, names = target.partition(":")
    _prefer(folder, module_name.partition(".")[0])
    try:
        found: Any = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise ConfigError(
            f"Cannot import `{module_name}` from {folder} or the import path: {type(error).__name__}: {error}"
        ) from error
    for name in names.split("."):
        if not hasattr(found, name):
            raise ConfigError(f"`{module_name}` has no `{names}`.{did_you_mean(name, dir(found))}")
        found = getattr(found, name)
    if not callable(found):
        raise ConfigError(f"`{target}` is not a function.")
    return found  # type: ignore[no-any-return]


def _prefer(folder: Path, package: str) -> None:
    """Put `folder` first on the import path, unless Python would hand back another module of that name."""
    importlib.invalidate_caches()
    beside = PathFinder.find_spec(package, [str(folder)])
    if beside and beside.origin and package in sys.modules:
        loaded = getattr(sys.modules[package], "__file__", None)
        if not loaded or not Path(loaded).samefile(beside.origin):
            raise ConfigError(
                f"Another module named `{package}` is already imported. Rename {beside.origin}."
            )
    sys.path[:] = [str(folder), *(entry for entry in sys.path if entry != str(folder))]


def filling_defaults(function: Function, schema: JsonSchema) -> Function:
    """`function`, of the same kind and signature, with the schema's defaults for the params left out."""

    def plain(*context: Any, **params: Any) -> Any:
        # Params that have become one pydantic model have that model's defaults.
        whole = any(isinstance(value, BaseModel) for value in params.values())
        return function(*context, **(params if whole else with_defaults(schema, params)))

    async def coroutine(*context: Any, **params: Any) -> Any:
        return await plain(*context, **params)

    def generator(*context: Any, **params: Any) -> Iterator[Any]:
        yield from plain(*context, **params)

    async def async_generator(*context: Any, **params: Any) -> AsyncIterator[Any]:
        async for chunk in plain(*context, **params):
            yield chunk

    kinds: list[tuple[Callable[[Any], bool], Function]] = [
        (inspect.iscoroutinefunction, coroutine),
        (inspect.isgeneratorfunction, generator),
        (inspect.isasyncgenfunction, async_generator),
    ]
    return functools.wraps(function)(next((kind for test, kind in kinds if test(function)), plain))

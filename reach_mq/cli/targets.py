"""Finds the agents that `reach worker` was told to run."""

from __future__ import annotations

import importlib
import importlib.util
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from reach_mq.agents.agent import Agent
from reach_mq.protocol.errors import ConfigError, did_you_mean

DOCUMENTS = (".yaml", ".yml", ".json")


def load_agents(targets: Sequence[str]) -> list[Agent]:
    """Each target is `module`, `module:agent`, `file.py`, `file.py:agent`, a manifest or a workflow."""
    return list(dict.fromkeys(agent for target in targets for agent in _load(target)))


def _load(target: str) -> list[Agent]:
    if target.lower().endswith(DOCUMENTS):
        from reach_mq.workflows.files import load_agent

        return [load_agent(Path(target))]
    source, _, attribute = target.rpartition(":")
    if not source or not attribute.isidentifier():
        source, attribute = target, ""
    agents = {name: value for name, value in vars(_import(source)).items() if isinstance(value, Agent)}
    if attribute and attribute not in agents:
        hint = did_you_mean(attribute, agents) or f" Its agents: {', '.join(agents) or 'none'}."
        raise ConfigError(f"`{source}` has no agent `{attribute}`.{hint}")
    if not agents:
        raise ConfigError(f'`{source}` has no agent. Define one at its top level: `agent = Agent("name")`.')
    return [agents[attribute]] if attribute else list(agents.values())


def _import(source: str) -> ModuleType:
    path = Path(source).absolute()
    if source.endswith(".py") and not path.is_file():
        raise ConfigError(f"There is no file `{source}`. Check the path, from {Path.cwd()}.")
    folder = str(path.parent if source.endswith(".py") else Path.cwd())
    if folder not in sys.path:
        sys.path.insert(0, folder)
    try:
        return _import_file(path) if source.endswith(".py") else importlib.import_module(source)
    except ConfigError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and f"{source}.".startswith(f"{error.name}."):
            raise ConfigError(
                f"There is no module `{source}` in {folder} or on the import path. "
                "A target is `module`, `module:agent`, `file.py`, a manifest or a workflow."
            ) from None
        frames = [f for f in traceback.extract_tb(error.__traceback__)[1:] if "importlib" not in f.filename]
        own = [frame for frame in frames if frame.filename != __file__]
        place = f" ({own[-1].filename}, line {own[-1].lineno})" if own else ""
        raise ConfigError(f"`{source}` does not import: {type(error).__name__}: {error}{place}") from None


def _import_file(path: Path) -> ModuleType:
    name = path.stem
    if (loaded := sys.modules.get(name)) and getattr(loaded, "__file__", None) == str(path):
        return loaded
    if loaded:  # `email.py`, say, must not replace the standard library's
        name = f"{name}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module

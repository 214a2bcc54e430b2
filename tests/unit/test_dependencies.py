"""pyproject.toml declares every package that the source imports, and relies on no other package to bring it."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
# The extras that each part may rely on. All other code has only the core dependencies.
EXTRAS = {
    "reach_mq/cli/health.py": ["server"],
    "reach_mq/files/bucket.py": ["files"],
    "reach_mq/history/metrics.py": ["server"],
    "reach_mq/manifest/a2a_": ["a2a"],
    "reach_mq/protocol/a2a_parts.py": ["a2a"],
    "reach_mq/pydantic_ai/": ["pydantic-ai"],
    "reach_mq/server/a2a/": ["a2a"],
    "reach_mq/semantic/": ["semantic"],
    "reach_mq/server/": ["server"],
    "reach_mq/server/mcp/": ["mcp"],
    "reach_mq/store/postgres/": ["postgres"],
    "reach_mq/store/redis.py": ["redis"],
    "reach_mq/store/redis_sockets.py": ["redis"],
}
# It brings PyTorch, so it is used only if the user has installed it, and the error otherwise says so.
LEFT_TO_THE_USER = {"sentence_transformers"}


def normalized(requirement):
    return re.sub(r"[-_.]+", "-", re.match(r"[\w.-]+", requirement)[0]).lower()


def declared_for(path):
    extras = [extra for part, names in EXTRAS.items() if path.startswith(part) for extra in names]
    optional = [each for extra in extras for each in PROJECT["optional-dependencies"][extra]]
    return set(map(normalized, PROJECT["dependencies"] + optional))


def imported_by(file):
    for node in ast.walk(ast.parse(file.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield node.module.partition(".")[0]


def test_every_imported_package_is_declared_where_it_is_needed():
    providers, undeclared = packages_distributions(), []
    exempt = {*sys.stdlib_module_names, "reach_mq", "workers", *LEFT_TO_THE_USER}
    for file in [*ROOT.glob("reach_mq/**/*.py"), *ROOT.glob("workers/**/*.py")]:
        path = file.relative_to(ROOT).as_posix()
        for module in set(imported_by(file)) - exempt:
            if declared_for(path).isdisjoint(map(normalized, providers.get(module, [module]))):
                undeclared.append(f"{path} imports {module}")
    assert undeclared == []

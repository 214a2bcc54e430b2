"""What each release offered, as lines of `owner: fact`, and how today's lines compare with them."""

import json
import tomllib
from pathlib import Path

HERE = Path(__file__).parent
RECORDED = HERE / "recorded"
VERSION = tomllib.loads((HERE.parents[1] / "pyproject.toml").read_text("utf-8"))["project"]["version"]
RECORD = "python -m tests.release.record"
BREAKS = "This breaks a release (see docs/reference/compatibility.md)."


def recorded(pattern):
    """The files of every release that match."""
    return sorted(RECORDED.glob(f"*/{pattern}"))


def label(path):
    return path.relative_to(RECORDED).as_posix()


def read(path):
    return json.loads(path.read_text("utf-8"))


def pinned(name):
    return {line for path in recorded(f"{name}.txt") for line in path.read_text("utf-8").splitlines()}


def compare(pins, lines):
    """The breaks and the additions. A demand works the other way round: it may go, but not come."""
    owners = {_owner(line) for line in pins}
    new = [line for line in dict.fromkeys(lines) if line not in pins]
    demands = [line for line in new if _is_demand(line) and _owner(line) in owners]
    gone = sorted(line for line in pins - set(lines) if not _is_demand(line))
    breaks = [f"gone or changed: {line}" for line in gone] + [f"newly demanded: {line}" for line in demands]
    return breaks, [line for line in new if line not in demands]


def _owner(line):
    return line.partition(": ")[0]


def _is_demand(line):
    return line.endswith(" required")


def losses(old, new, at="$"):
    """Where `new` lacks or changes something of `old`. It may have more keys."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [
            loss
            for key in old
            for loss in (losses(old[key], new[key], f"{at}.{key}") if key in new else [f"{at}.{key} is gone"])
        ]
    if isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        return [loss for i, item in enumerate(old) for loss in losses(item, new[i], f"{at}[{i}]")]
    return [] if old == new else [f"{at} was {old!r} and is {new!r}"]


def assert_whole(old, new):
    lost = losses(old, new)
    assert not lost, "\n".join([BREAKS, *lost])

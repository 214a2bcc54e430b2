"""Records what this version offers and writes: `python -m tests.release.record`. It only ever adds."""

import asyncio
import json
import os
import sys
from contextlib import chdir
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

from tests.release import dumps, pins
from tests.release.samples import samples, waiting
from tests.release.scene import play
from tests.release.shop import CENTURY
from tests.release.surface import SURFACES
from tests.support import Postgres, Redis


def add_facts(name, lines):
    """Gives the breaks. While there are any, nothing is added."""
    breaks, additions = pins.compare(pins.pinned(name), lines)
    if additions and not breaks:
        _write(f"{name}.txt", "".join(f"{line}\n" for line in additions), "a")
    return breaks


def add_file(name, text):
    if not (pins.RECORDED / pins.VERSION / name).exists():
        _write(name, text, "x")


def _write(name, text, mode):
    path = pins.RECORDED / pins.VERSION / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open(mode, encoding="utf-8", newline="\n") as file:
        file.write(text)
    print(f"{pins.label(path)}: added {len(text.splitlines())} lines")


def _add_store(name, url, dump):
    text, contents, traffic = asyncio.run(play(url, dump))
    add_file(f"stores/{name}", text)
    sections = {"contents": contents, "queues": waiting(traffic, contents["records"])}
    add_file(f"stores/{Path(name).stem}.expected.json", _json(sections, levels=3) + "\n")
    for kind, message in samples(traffic).items():
        add_file(f"messages/{kind}.json", _json(message, levels=3) + "\n")


def _json(value, levels, indent=""):
    """Indented for `levels` levels only, so that a record or an event is one line."""
    if not (levels and value and isinstance(value, dict | list)):
        return json.dumps(value, ensure_ascii=False)
    inner = indent + "  "
    if isinstance(value, list):
        return "[\n" + ",\n".join(inner + _json(item, levels - 1, inner) for item in value) + f"\n{indent}]"
    lines = (f"{inner}{json.dumps(key)}: {_json(item, levels - 1, inner)}" for key, item in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{indent}}}"


def main(folder):
    if breaks := [line for name, facts in SURFACES.items() for line in add_facts(name, list(facts()))]:
        sys.exit("\n".join([pins.BREAKS, *breaks]))
    path = folder / "store.db"
    _add_store("sqlite.sql", f"sqlite:///{path}", partial(dumps.dump_sqlite, path))
    (folder / "redis").mkdir()
    with Redis(folder / "redis") as server:
        _add_store("redis.jsonl", server.url, partial(dumps.dump_redis, server.url))
    (folder / "postgres").mkdir()
    with Postgres(folder / "postgres") as server:
        _add_store("postgres.sql", server.url, partial(dumps.dump_postgres, server))


if __name__ == "__main__":
    # Neither this machine's settings, nor its `.env`, nor its name may get into the files.
    with TemporaryDirectory() as scratch, chdir(scratch), patch("socket.gethostname", lambda: "host"):
        for variable in [name for name in os.environ if name.upper().startswith("REACH_")]:
            del os.environ[variable]
        os.environ.update(REACH_HOME=scratch, REACH_RESULT_TTL=str(CENTURY), REACH_LEASE="3")
        main(Path(scratch))

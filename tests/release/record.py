"""Records what this version offers and writes: `python -m tests.release.record`. It only ever adds."""

import asyncio
import json
import os
import sys
from contextlib import chdir, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp
from unittest.mock import patch

from tests.release import commands, dumps, parked_scene, pins
from tests.release.samples import samples, waiting
from tests.release.scene import play
from tests.release.shop import CENTURY
from tests.release.surface import SURFACES
from tests.support import Broker, Postgres, Reach, Redis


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


def _add_parked_store(name, url, dump):
    text, expected = asyncio.run(parked_scene.play(url, dump))
    add_file(f"parked/{name}", text)
    add_file(f"parked/{Path(name).stem}.expected.json", _json(expected, levels=3) + "\n")


def _facts_of_commands(folder):
    with Broker(mkdtemp(dir=folder)) as broker, closing(Reach(folder, {"REACH_URL": broker.url})) as reach:
        return list(commands.facts(reach))


def _new_stores(folder):
    """An empty store of each kind: the name of its dump, its URL, and a function that dumps it."""
    path = Path(mkdtemp(dir=folder), "store.db")
    yield "sqlite.sql", f"sqlite:///{path}", partial(dumps.dump_sqlite, path)
    with Redis(Path(mkdtemp(dir=folder))) as server:
        yield "redis.jsonl", server.url, partial(dumps.dump_redis, server.url)
    with Postgres(Path(mkdtemp(dir=folder))) as server:
        yield "postgres.sql", server.url, partial(dumps.dump_postgres, server)


def main(folder):
    surfaces = SURFACES | {"commands": partial(_facts_of_commands, folder)}
    if breaks := [line for name, facts in surfaces.items() for line in add_facts(name, list(facts()))]:
        sys.exit("\n".join([pins.BREAKS, *breaks]))
    for add in (_add_store, _add_parked_store):
        for store in _new_stores(folder):
            add(*store)


if __name__ == "__main__":
    # Neither this machine's settings, nor its `.env`, nor its name may get into the files.
    with TemporaryDirectory() as scratch, chdir(scratch), patch("socket.gethostname", lambda: "host"):
        for variable in [name for name in os.environ if name.upper().startswith("REACH_")]:
            del os.environ[variable]
        os.environ.update(REACH_HOME=scratch, REACH_RESULT_TTL=str(CENTURY), REACH_LEASE="3")
        main(Path(scratch))

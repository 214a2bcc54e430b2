"""Two agents that pass files on, for workers in processes of their own."""

import tempfile
from pathlib import Path

from reach_mq import Agent, Context, File, remote

front = Agent("front", calls=["paper.stamp"])
back = Agent("back")


@remote("paper.stamp")
def stamp(doc: File) -> File: ...


@front.capability("paper.handle", timeout=200)
async def handle(doc: File, ctx: Context) -> dict:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        await doc.save(copy := Path(folder, doc.name))
        return {"stamped": await ctx.run(stamp(File.from_path(copy)))}


@back.capability("paper.stamp", timeout=200)
def add_stamp(doc: File) -> File:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        doc.save_sync(copy := Path(folder, f"stamped-{doc.name}"))
        with copy.open("ab") as paper:
            paper.write(b"stamp")
        return File.from_path(copy)

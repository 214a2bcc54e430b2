"""`--save`: writes the files of a result into a folder."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from reach_mq.cli.common import err
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.files import references

if TYPE_CHECKING:
    from reach_mq.client.client import Client

Save = Annotated[Path | None, typer.Option(metavar="FOLDER", help="Save the result's files in this folder.")]


class Saver:
    def __init__(self, folder: Path) -> None:
        """The folder is made at once, so that a wrong one is refused before any task runs."""
        self._folder = folder.expanduser()
        self._taken: set[Path] = set()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ConfigError(f"--save cannot use the folder {folder}: {error.strerror}.") from None

    async def save(self, client: Client, result: Any) -> None:
        for file in map(client.file, references(result)):
            path = self._folder / (file.name or file.digest)
            if path in self._taken or path.exists():
                # No other content is replaced. Whatever has this longer name is the same file.
                path = path.with_name(f"{path.stem:.50}-{file.digest[:12]}{path.suffix:.10}")
            self._taken.add(path)
            try:
                await file.save(path)
            except OSError as error:
                raise ConfigError(f"Cannot write {path}: {error.strerror}.") from None
            err.print(f"Saved {path}")

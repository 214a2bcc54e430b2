"""A file in params or in a result."""

from __future__ import annotations

import base64
import copy
import io
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, Self
from weakref import WeakValueDictionary

from pydantic import ValidationError
from pydantic_core import PydanticSerializationUnexpectedValue, core_schema

from reach_mq.files import content
from reach_mq.files.content import Content, Held, OnDisk, Stored
from reach_mq.files.reference import JSON_SCHEMA, MAX_INLINE, Reference, content_type_for
from reach_mq.files.storage import Storage
from reach_mq.files.transfers import Transfer, write_whole
from reach_mq.protocol.codec import explain
from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.files import KIND, Referable, current_storage, written_files

#: The files that wait to be uploaded, by the tokens that stand for them until then.
UNSENT: WeakValueDictionary[str, File] = WeakValueDictionary()


class File(Referable):
    """Content with a `name`, a `size` and a `content_type`. Make one with `from_path` or `from_bytes`."""

    def __init__(self, _content: Content, _name: str | None = None, _content_type: str = "") -> None:
        if not isinstance(_content, Held | OnDisk | Stored):
            raise ConfigError("Make a file with `File.from_path(path)` or `File.from_bytes(data)`.")
        self._content = _content
        self.name, self.size, self.content_type = _name, _content.size, _content_type
        self._token: str | None = None
        if self.size > MAX_INLINE and not isinstance(_content, Stored):
            self._token = os.urandom(16).hex()
            UNSENT[self._token] = self

    @classmethod
    def from_path(
        cls, path: str | os.PathLike[str], name: str | None = None, content_type: str | None = None
    ) -> Self:
        """A large file is read when it is sent. It may be deleted before that, but not changed."""
        path = Path(path).expanduser()
        return cls._described(content.at(path), path.name if name is None else name, content_type)

    @classmethod
    def from_bytes(cls, data: bytes, name: str | None = None, content_type: str | None = None) -> Self:
        if not isinstance(data, bytes | bytearray | memoryview):
            raise ConfigError(f"`File.from_bytes` takes bytes, not {type(data).__name__}. Encode text first.")
        return cls._described(Held(bytes(data)), name, content_type)

    @classmethod
    def _described(cls, source: Held | OnDisk, name: str | None, content_type: str | None) -> Self:
        try:
            Reference(kind=KIND, name=name, content_type=content_type, data=b"")
        except ValidationError as error:
            raise ConfigError(f"Wrong file: {explain(error)}.") from None
        return cls(source, name, content_type or content_type_for(name))

    @property
    def digest(self) -> str:
        """The SHA-256 of its content, in hex. For a file of your own, the first use reads all of it."""
        return self._content.digest()

    async def read(self) -> bytes:
        if isinstance(self._content, Held):
            return self._content.data
        transfer = Transfer()
        return await transfer.run(lambda: _joined(transfer.while_wanted(self._content.chunks())))

    async def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to `path`, whole or not at all, with little memory."""
        transfer = Transfer()
        await transfer.run(lambda: write_whole(Path(path), transfer.while_wanted(self._content.chunks())))

    def read_sync(self) -> bytes:
        return _joined(self._content.chunks())

    def save_sync(self, path: str | os.PathLike[str]) -> None:
        write_whole(Path(path), self._content.chunks())

    def __repr__(self) -> str:
        return f"File(name={self.name!r}, size={self.size}, content_type={self.content_type!r})"

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, File):
            return NotImplemented
        return self._description() == other._description() and self.digest == other.digest

    def __hash__(self) -> int:
        return hash((self.name, self.size))

    def __deepcopy__(self, _: object) -> Self:
        return self

    def _description(self) -> dict[str, Any]:
        return {"kind": KIND, "name": self.name, "size": self.size, "content_type": self.content_type}

    def _reference(self) -> dict[str, Any]:
        if self._token:
            if (written := written_files.get()) is not None:
                written.append(self)
            # Hashing it here would block the event loop. `files.sending` completes the reference.
            return self._description() | {"unsent": self._token}
        if isinstance(self._content, Held):
            return self._stored_reference() | {"data": base64.b64encode(self._content.data).decode()}
        return self._stored_reference()

    def _stored_reference(self) -> dict[str, Any]:
        return self._description() | {"digest": self.digest}

    @classmethod
    def __get_pydantic_core_schema__(cls, *_: Any) -> core_schema.CoreSchema:
        writing = core_schema.plain_serializer_function_ser_schema(_write, when_used="json")
        return core_schema.no_info_plain_validator_function(file_for, serialization=writing)

    @classmethod
    def __get_pydantic_json_schema__(cls, *_: Any) -> dict[str, Any]:
        return copy.deepcopy(JSON_SCHEMA)


def file_for(value: object) -> File:
    """The file that a reference stands for. Raises `ValueError`."""
    if isinstance(value, File):
        return value
    if not isinstance(value, dict) or value.get("kind") != KIND:
        raise ValueError(
            "expected a file: `File.from_path(path)` in Python, `KEY=@PATH` on the command line, "
            "or the answer of POST /v1/files"
        )
    if "unsent" in value:
        if (file := UNSENT.get(str(value["unsent"]))) is None:
            raise ValueError("this file was turned into JSON before it was sent; pass the `File` itself")
        return file
    try:
        reference = Reference.model_validate(value)
    except ValidationError as error:
        raise ValueError(f"not a file's reference ({explain(error)})") from None
    content_type = reference.content_type or content_type_for(reference.name)
    if reference.data is not None:
        return File(Held(reference.data), reference.name, content_type)
    assert reference.digest and reference.size is not None
    return File(Stored(reference.digest, reference.size, current_storage.get()), reference.name, content_type)


def file_in(storage: Storage, reference: object) -> File:
    token = current_storage.set(storage)
    try:
        return file_for(reference)
    except ValueError as error:
        raise ConfigError(f"This is no file: {error}.") from None
    finally:
        current_storage.reset(token)


def chunks_of(file: File) -> Iterator[bytes]:
    """For the rest of the package."""
    return file._content.chunks()


def _write(value: object) -> dict[str, Any]:
    if not isinstance(value, File):
        raise PydanticSerializationUnexpectedValue("Expected a `File`")  # so a union tries its next member
    return value._reference()


def _joined(chunks: Iterable[bytes]) -> bytes:
    buffer = io.BytesIO()  # unlike a join, it does not hold the content twice
    buffer.writelines(chunks)
    return buffer.getvalue()

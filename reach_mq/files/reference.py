"""The rules for a file's reference, which anyone may have written."""

from __future__ import annotations

import base64
import hashlib
import re
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from reach_mq.protocol.files import KIND
from reach_mq.protocol.messages import Model

MAX_INLINE = 64 * 1024
DIGEST = r"^[0-9a-f]{64}$"
_UNFIT_NAME = re.compile(r"[/\\\x00-\x1f\x7f]|^\.{0,2}\Z")

JSON_SCHEMA: dict[str, Any] = {
    "type": "object",
    "description": "A file: the answer of POST /v1/files, or its content as `data`.",
    "properties": {
        "kind": {"const": KIND},
        "name": {"type": ["string", "null"]},
        "content_type": {"type": ["string", "null"]},
        "size": {"type": "integer"},
        "digest": {"type": "string"},
        "data": {"type": "string", "contentEncoding": "base64"},
    },
    "required": ["kind"],
}


class Reference(Model):
    """A file. Put this object, as it is, wherever params take one."""

    model_config = ConfigDict(strict=True)

    kind: Literal["reach.file"]
    name: str | None = Field(None, max_length=255)
    content_type: str | None = Field(None, pattern=r"^[ -~]{1,255}$")
    size: int | None = Field(None, ge=0)
    digest: str | None = Field(None, pattern=DIGEST, description="The SHA-256 of the content.")
    data: bytes | None = Field(None, description="The content of a small file, in base64.")

    @field_validator("name")
    @classmethod
    def _is_no_path(cls, name: str | None) -> str | None:
        # Handlers join it to a folder of theirs, so it must not lead out of that.
        if name is not None and _UNFIT_NAME.search(name):
            raise ValueError("use a plain name such as report.pdf, without slashes or control characters")
        return name

    @field_validator("data", mode="before")
    @classmethod
    def _decoded(cls, data: object) -> object:
        return base64.b64decode(data, validate=True) if isinstance(data, str) else data

    @model_validator(mode="after")
    def _names_one_content(self) -> Self:
        if self.data is None:
            if self.digest is None or self.size is None:
                raise ValueError("it needs `data`, or `digest` and `size`")
        elif self.size not in (None, len(self.data)) or self.digest not in (None, sha256(self.data)):
            raise ValueError("`size` and `digest` are not those of `data`")
        return self


def sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def content_type_for(name: str | None) -> str:
    import mimetypes

    kind, compression = mimetypes.guess_type(f"./{name or ''}")
    return kind if kind and not compression else "application/octet-stream"

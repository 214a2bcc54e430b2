"""Uploading and downloading files. Neither holds a file in memory."""

import asyncio
import tempfile
from collections.abc import AsyncIterator, Iterator
from typing import IO, Annotated, Any

from fastapi import Path, Query, Request, Response
from fastapi.responses import JSONResponse, StreamingResponse
from starlette.requests import ClientDisconnect

from reach_mq.background import in_our_thread
from reach_mq.files.file import File
from reach_mq.files.reference import DIGEST, Reference
from reach_mq.files.sending import store_file
from reach_mq.files.storage import CHUNK, Storage
from reach_mq.protocol.errors import FileGone, ReachError, Unavailable
from reach_mq.protocol.files import KIND
from reach_mq.server.api.common import Fabric, Who, new_router
from reach_mq.server.errors import documented

PATIENCE = 60  # seconds that an upload may stand still
BYTES: dict[str, Any] = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
# What curl sends unless it is told otherwise. It says nothing of the file.
NO_TYPE = ("", "application/x-www-form-urlencoded", "application/octet-stream")

router = new_router("files")


@router.post(
    "/files",
    response_model=Reference,
    responses=documented(400, 409, 415),
    openapi_extra={"requestBody": {"content": BYTES}},
)
async def upload_file(
    http: Request, fabric: Fabric, visitor: Who, name: Annotated[str | None, Query(max_length=255)] = None
) -> Response:
    """The body is the file's content, of up to REACH_MAX_FILE_BYTES. The answer stands for it in params."""
    content_type = http.headers.get("content-type", "")
    if content_type.lower().startswith("multipart/form-data"):
        message = "Send the file's own bytes and no form, as with `curl --data-binary @report.pdf`."
        raise ReachError("unsupported_media_type", message)
    await (await fabric.store()).require_upgrade("files")
    described = File.from_bytes(b"", name, None if content_type in NO_TYPE else content_type)
    # Its place in the storage follows from its digest, which is known only after its last byte.
    with tempfile.NamedTemporaryFile(prefix="reach-upload-") as spool:
        await _receive(http, spool, fabric.storage)
        file = File.from_path(spool.name)
        file.name, file.content_type = described.name, described.content_type
        reference = await store_file(file, fabric.storage)
    await visitor.grant_files(reference)
    return JSONResponse(reference)


@router.get(
    "/files/{digest}",
    response_class=StreamingResponse,
    responses={200: {"content": BYTES}, **documented(404, 409, 410)},
)
async def download_file(
    fabric: Fabric, visitor: Who, digest: Annotated[str, Path(pattern=DIGEST)]
) -> Response:
    """The content. Its name and type are in its reference."""
    try:
        await visitor.check_files({"kind": KIND, "digest": digest})
        chunks = await in_our_thread(fabric.storage.read, digest)
    except FileGone as error:
        hint = "If its reference has `data`, that is its content, in base64, and it was never stored."
        raise ReachError(error.code, f"{hint} Otherwise: {error.message}") from None
    # A browser must never show it as a page of the console's origin.
    headers = {"Content-Disposition": "attachment", "X-Content-Type-Options": "nosniff"}
    return StreamingResponse(_each(chunks), media_type="application/octet-stream", headers=headers)


async def _receive(http: Request, spool: IO[bytes], storage: Storage) -> None:
    pieces, pending, size = http.stream(), bytearray(), 0
    try:
        while True:
            async with asyncio.timeout(PATIENCE):
                piece = await anext(pieces, None)
            size += len(piece or b"")
            storage.check_size(size)
            pending += piece or b""
            if piece is None or len(pending) >= CHUNK:
                await in_our_thread(spool.write, pending)
                pending = bytearray()
            if piece is None:
                return spool.flush()
    except (ClientDisconnect, TimeoutError):
        raise ReachError("invalid_message", f"The body broke off, or stood still for {PATIENCE} s.") from None
    except OSError as error:
        raise Unavailable(f"The gateway's temporary folder cannot take the file: {error.strerror}.") from None


async def _each(chunks: Iterator[bytes]) -> AsyncIterator[bytes]:
    while chunk := await in_our_thread(next, chunks, b""):
        yield chunk

"""Fits names into diagrams. Those are set in a fixed-width font, in which a Chinese character takes two cells."""

from __future__ import annotations

import re

from rich.cells import cell_len, chop_cells

CELL, LINE = 7.3, 15  # pixels
MAX_LINES = 8
_PIECE = re.compile(r"[^ ._-]*[ ._-]+|[^ ._-]+")


def wrapped(text: str, width: float) -> list[str]:
    """Names often differ only at their ends, so they are broken into lines and not cut."""
    cells, lines = max(int(width / CELL), 2), [""]
    for piece in _PIECE.findall(re.sub(r"\s", " ", text)):
        for part in chop_cells(piece, cells):
            if cell_len(lines[-1] + part.rstrip()) > cells:
                lines.append("")
            lines[-1] += part
    if len(lines) > MAX_LINES:
        lines[MAX_LINES // 2 : 1 - MAX_LINES // 2] = ["…"]
    return lines if text else []

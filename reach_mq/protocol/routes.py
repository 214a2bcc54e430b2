"""What routing by meaning decides."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Route:
    """Send `text`, the whole message or one part of it, to `capability`. `score` is the fit, from 0 to 1."""

    capability: str
    text: str
    score: float

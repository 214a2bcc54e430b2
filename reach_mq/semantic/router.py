"""The offline router: no broker, only a catalogue and a model."""

from __future__ import annotations

import copy
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from os import PathLike
from typing import Any, NamedTuple

from reach_mq.protocol.errors import ConfigError
from reach_mq.protocol.messages import Route
from reach_mq.semantic import splitting
from reach_mq.semantic.catalogue import read_catalogue
from reach_mq.semantic.classifier import Classifier
from reach_mq.semantic.encoders import Embedding, Encoder, load_encoder
from reach_mq.semantic.splitting import Span

MAX_CHARACTERS = 100_000
EDGE = 400  # a long text is judged by this many characters from either end, where people say what they want
REFUSE_BELOW = 0.4  # of a typical score


class _Fit(NamedTuple):
    capability: str
    score: float
    typical: float


class Router:
    """Chooses the capabilities that fit a text. It never changes once made, so threads can share it.

    Each capability is a mapping with `name`, `description` and `examples`. `model` is a name on the
    Hugging Face hub or a folder. `threshold` is the least score to accept, in place of the calibrated one.
    """

    def __init__(
        self,
        capabilities: Iterable[Mapping[str, Any]],
        model: str | PathLike[str] | Encoder | None = None,
        *,
        threshold: float | None = None,
    ) -> None:
        if threshold is not None and not 0 <= threshold <= 1:
            raise ConfigError(f"The threshold is a score from 0 to 1, not {threshold}.")
        catalogue = read_catalogue(capabilities)
        self._threshold = threshold
        self._encoder = load_encoder(model) if model is None or isinstance(model, str | PathLike) else model
        self._learn(catalogue, known={})

    def with_capabilities(self, capabilities: Iterable[Mapping[str, Any]]) -> Router:
        """A router for another catalogue. Only texts that this one has not seen are embedded."""
        router = copy.copy(self)
        router._learn(read_catalogue(capabilities), known=self._embeddings)
        return router

    def route(self, text: str, split: bool = False, refuse: bool = True) -> list[Route]:
        """The capability that fits `text`, or with `split` one for each request in it, in the text's order.

        The list is empty when nothing fits. With `refuse=False` the nearest capability always does.
        """
        if len(text) > MAX_CHARACTERS:
            raise ConfigError(
                f"The text has {len(text):,} characters and the limit is {MAX_CHARACTERS:,}. "
                "Route the request, and send the document as a parameter.",
                code="too_large",
            )
        if not self._names or not text.strip():
            return []
        fits: dict[Span, _Fit] = {}

        def rate(spans: Sequence[Span]) -> list[float | None]:
            fits.update(zip(spans, self._fits([text[start:end] for start, end in spans]), strict=True))
            return [self._worth(fits[span]) for span in spans]

        whole = Span(0, len(text))
        if split:
            routes = _merge(text, {span: fits[span] for span in splitting.split(text, rate)})
            if len(routes) > 1:
                return routes
        fit = fits.get(whole) or self._fits([text])[0]
        return [] if refuse and not self._accepts(fit) else [Route(fit.capability, text, fit.score)]

    def _learn(self, catalogue: Mapping[str, list[str]], known: Mapping[str, Embedding]) -> None:
        self._names = list(catalogue)
        texts = [_readable(text) for examples in catalogue.values() for text in examples]
        labels = [label for label, examples in enumerate(catalogue.values()) for _ in examples]
        self._embeddings: dict[str, Embedding] = {
            text: known.get(text) or self._encoder.encode(text) for text in dict.fromkeys(texts)
        }
        if texts:
            self._classifier = Classifier(texts, [self._embeddings[text] for text in texts], labels)

    def _fits(self, texts: Sequence[str]) -> list[_Fit]:
        texts = [_readable(text) for text in texts]
        embeddings = [self._encoder.encode(text) for text in texts]
        return [
            _Fit(
                self._names[row.argmax()],
                round(float(row.max().clip(0, 1)), 4),
                self._classifier.typical(each),
            )
            for row, each in zip(self._classifier.scores(texts, embeddings), embeddings, strict=True)
        ]

    def _accepts(self, fit: _Fit) -> bool:
        return fit.score >= (REFUSE_BELOW * fit.typical if self._threshold is None else self._threshold)

    def _worth(self, fit: _Fit) -> float | None:
        # A low threshold lets more messages in, but does not turn greetings into requests.
        worth = fit.score / fit.typical
        return worth if worth >= REFUSE_BELOW and self._accepts(fit) else None


def _readable(text: str) -> str:
    text = text.strip()
    if len(text) > 2 * EDGE:
        text = f"{text[:EDGE]} {text[-EDGE:]}"
    # An emoji makes the word that it touches unknown to the model, and half of one stops the tokenizer.
    text = unicodedata.normalize("NFKC", text)
    return "".join(" " if unicodedata.category(each) in ("So", "Cs") else each for each in text)


def _merge(text: str, parts: Mapping[Span, _Fit]) -> list[Route]:
    """One route per capability. Neighbouring parts keep the words between them."""
    pieces: dict[str, list[str]] = {}
    for capability, group in groupby(parts, key=lambda span: parts[span].capability):
        spans = list(group)
        pieces.setdefault(capability, []).append(text[spans[0].start : spans[-1].end].strip())
    return [
        Route(name, "\n".join(texts), max(fit.score for fit in parts.values() if fit.capability == name))
        for name, texts in pieces.items()
    ]

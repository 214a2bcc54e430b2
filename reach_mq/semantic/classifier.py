"""How well a text fits each capability: kernel ridge regression on meaning and spelling together.

It trains in one matrix inversion, and the same inverse tells how every example would have scored had it
been left out. That is what refusal and splitting are calibrated on.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from sklearn.feature_extraction.text import HashingVectorizer, TfidfTransformer

from reach_mq.semantic.encoders import Embedding, Floats

CJK = "\u3040-\u30ff\u3400-\u9fff\uac00-\ud7af"
_RUNS = re.compile(rf"([{CJK}]+)|([^\W{CJK}]+)")

MEANING = 0.8  # the model's share of a similarity, for a text that it can read; spelling has the rest
RIDGE = 0.2
LEGIBLE = 0.8  # the share of known tokens from which a model can read a text
LEAST_TYPICAL = 0.15  # for catalogues too thin to calibrate on, such as descriptions alone


def _grams(text: str) -> Iterator[str]:
    for characters, word in _RUNS.findall(text.casefold()):
        if characters:
            yield from characters * 2  # a character counts for more than a pair, which may straddle words
            yield from (characters[at : at + 2] for at in range(len(characters) - 1))
        else:
            word = f" {word} "
            yield from (word[at : at + size] for size in (3, 4) for at in range(len(word) - size + 1))


# Hashed, so that words no example has still count, against every capability alike.
_COUNTS = HashingVectorizer(analyzer=_grams, alternate_sign=False, norm=None, dtype=np.float32)


class Classifier:
    def __init__(self, texts: Sequence[str], embeddings: Sequence[Embedding], labels: Sequence[int]) -> None:
        self._tfidf = TfidfTransformer(sublinear_tf=True).fit(_COUNTS.transform(texts))
        meaning, spelling = self._features(texts, embeddings)
        self._meaning, self._spelling = meaning.T, spelling.T.tocsr()

        kernel = self._kernel(meaning, spelling)
        kernel[np.diag_indices_from(kernel)] += RIDGE
        inverse = np.linalg.inv(kernel)
        targets = np.eye(max(labels) + 1, dtype=np.float32)[list(labels)]
        self._weights = inverse @ targets

        left_out = (targets - self._weights / inverse.diagonal()[:, None]).max(axis=1)
        # Spelling alone scores lower than meaning, so a bilingual catalogue has two scales.
        legible = np.array([each.legibility >= LEGIBLE for each in embeddings])
        self._typical = {
            kind: max(
                float(np.median(left_out[legible == kind] if kind in legible else left_out)), LEAST_TYPICAL
            )
            for kind in (True, False)
        }

    def scores(self, texts: Sequence[str], embeddings: Sequence[Embedding]) -> Floats:
        """A row per text and a column per label: near 1 for an example, near 0 for something unrelated."""
        scores: Floats = self._kernel(*self._features(texts, embeddings)) @ self._weights
        return scores

    def typical(self, embedding: Embedding) -> float:
        """What a new text of this kind scores when it does belong to a capability."""
        return self._typical[embedding.legibility >= LEGIBLE]

    def _features(self, texts: Sequence[str], embeddings: Sequence[Embedding]) -> tuple[Floats, Any]:
        # To an English model all Chinese looks alike, so the less it can read, the less it is heard.
        legibility = np.array([[each.legibility] for each in embeddings], dtype=np.float32)
        share = MEANING * np.minimum(legibility / LEGIBLE, 1) ** 4
        meaning = np.stack([each.vector for each in embeddings]) * np.sqrt(share)
        spelling = self._tfidf.transform(_COUNTS.transform(texts)).multiply(np.sqrt(1 - share))
        return meaning, spelling.tocsr()

    def _kernel(self, meaning: Floats, spelling: Any) -> Floats:
        similarity = meaning @ self._meaning + (spelling @ self._spelling).toarray()
        kernel: Floats = np.maximum(similarity, 0) ** 2  # squared, so that near examples outvote far ones
        return kernel

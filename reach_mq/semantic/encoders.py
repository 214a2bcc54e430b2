"""Sentence-embedding models: finding one, loading it, and turning a text into a vector."""

from __future__ import annotations

import json
from contextlib import suppress
from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import onnxruntime
from huggingface_hub import snapshot_download
from numpy.typing import NDArray
from tokenizers import Tokenizer
from tqdm import tqdm  # type: ignore[import-untyped]

from reach_mq.protocol.errors import ConfigError

DEFAULT_MODEL = "Xenova/all-MiniLM-L6-v2"
ONNX_FILES = ("onnx/model_quantized.onnx", "onnx/model.onnx", "model.onnx")
POOLING_FILE = "1_Pooling/config.json"
MAX_TOKENS = 256

Floats = NDArray[np.float32]


class Embedding(NamedTuple):
    vector: Floats  # of length 1
    legibility: float  # the share of the text's tokens that the model knows


class Encoder(Protocol):
    def encode(self, text: str) -> Embedding: ...


class OnnxEncoder:
    """Takes one text at a time: int8 models scale by batch, so a batch would change each text's vector."""

    def __init__(self, folder: Path, weights: Path) -> None:
        spec = json.loads((folder / "tokenizer.json").read_bytes())
        spec["padding"] = None
        spec["truncation"] = {"max_length": MAX_TOKENS, "strategy": "LongestFirst", "stride": 0}
        tokenizer: Any = Tokenizer.from_str(json.dumps(spec))
        # tokenizers 1 encodes only once compiled, and sentence-transformers still needs tokenizers 0.
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        model = spec["model"]
        self._unknown = model["unk_id"] if "unk_id" in model else model["vocab"].get(model.get("unk_token"))

        pooling = folder / POOLING_FILE
        self._first_token = pooling.exists() and json.loads(pooling.read_bytes()).get(
            "pooling_mode_cls_token"
        )

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 4
        self._session = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
        self._inputs = [each.name for each in self._session.get_inputs()]

    def encode(self, text: str) -> Embedding:
        tokens = self._tokenizer.encode(text).ids
        ids = np.array([tokens], dtype=np.int64)
        feed = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        states = self._session.run(None, {name: feed[name] for name in self._inputs})[0][0]
        vector = states[0] if self._first_token else states.mean(axis=0)
        return _embedding(vector, tokens, self._unknown)


class TorchEncoder:
    def __init__(self, model: str) -> None:
        from sentence_transformers import SentenceTransformer

        self._model = SentenceTransformer(model, device="cpu")

    def encode(self, text: str) -> Embedding:
        tokenizer = self._model.tokenizer
        tokens = tokenizer(text, truncation=True).input_ids
        return _embedding(self._model.encode(text, show_progress_bar=False), tokens, tokenizer.unk_token_id)


def _embedding(vector: Floats, tokens: list[int], unknown: int | None) -> Embedding:
    words = tokens[1:-1]  # without the start and end marks
    known = sum(token != unknown for token in words)
    return Embedding((vector / np.linalg.norm(vector)).astype(np.float32), known / max(len(words), 1))


def load_encoder(model: str | PathLike[str] | None = None) -> Encoder:
    """Load a model from a folder, or by its name on the Hugging Face hub."""
    name = str(model or DEFAULT_MODEL)
    folder = Path(name).expanduser()
    is_local = folder.is_dir()
    if not is_local:
        folder = _download(name)
    weights = _onnx_file(folder)
    if weights is None and not find_spec("sentence_transformers"):
        raise ConfigError(
            f"The model `{name}` has no ONNX file ({', '.join(ONNX_FILES)}). "
            "Choose one that has, or pip install sentence-transformers."
        )
    try:
        encoder = OnnxEncoder(folder, weights) if weights else TorchEncoder(str(folder) if is_local else name)
        encoder.encode("A model that loads may still be of the wrong kind.")
    except Exception as error:  # these libraries' errors share no narrower base
        raise ConfigError(f"Cannot use `{name}` as a sentence-embedding model: {error}") from error
    return encoder


def _onnx_file(folder: Path) -> Path | None:
    return next((folder / name for name in ONNX_FILES if (folder / name).is_file()), None)


class _NoProgress(tqdm):  # type: ignore[misc]
    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **{**options, "disable": True})


def _download(name: str) -> Path:
    """The model's folder in the hub's cache, with its smallest ONNX file if it has any."""

    def fetch(weights: str, *, offline: bool) -> Path:
        files = [weights, "tokenizer.json", POOLING_FILE]
        return Path(
            snapshot_download(name, allow_patterns=files, local_files_only=offline, tqdm_class=_NoProgress)
        )

    # The cache comes first, so that a restart never waits for the hub.
    for weights in ONNX_FILES:
        with suppress(OSError, ValueError):
            folder = fetch(weights, offline=True)
            if _onnx_file(folder) and (folder / "tokenizer.json").exists():
                return folder
    try:
        for weights in ONNX_FILES:
            folder = fetch(weights, offline=False)
            if _onnx_file(folder):
                break
    except Exception as error:  # its HTTP library, and so its errors, differ between releases
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"The model `{name}` is not a folder, and downloading it from the Hugging Face hub failed. "
            f"Check the name and the network, or give a folder that holds the model. Cause: {cause}",
            code="model_unavailable",
        ) from error
    return folder

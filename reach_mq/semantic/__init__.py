"""Routing by meaning: from a customer's words to the capabilities that fit them."""

from importlib.util import find_spec

if not all(map(find_spec, ("huggingface_hub", "onnxruntime", "sklearn", "tokenizers"))):
    raise ModuleNotFoundError("Routing by meaning needs an extra: pip install 'reach-mq[semantic]'")

from reach_mq.semantic.router import Router

__all__ = ["Router"]

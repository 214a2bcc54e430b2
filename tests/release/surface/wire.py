"""The fields of every message. A default is part of the format: it is what a missing field means."""

from typing import get_args

from pydantic import BaseModel

from reach_mq.protocol.schemas import KINDS
from tests.release.surface.values import field_facts

BY_TYPE = {kind.model_fields["type"].default: kind for kind in KINDS}


def facts():
    for name, kind in BY_TYPE.items():
        yield from _model(name, kind)


def models_in(annotation):
    if parts := get_args(annotation):
        return [model for part in parts for model in models_in(part)]
    return [annotation] if isinstance(annotation, type) and issubclass(annotation, BaseModel) else []


def _model(owner, model):
    model.model_rebuild()
    for name, field in model.model_fields.items():
        yield from field_facts(f"{owner}: {field.alias or name}", field)
        for inner in models_in(field.annotation):
            if inner not in KINDS:
                yield from _model(f"{owner}.{name}", inner)

"""Spells defaults and model fields alike on every version of Python and pydantic."""

import json
from enum import Enum
from typing import Literal, get_args, get_origin


def spell(value):
    if isinstance(value, Enum):
        value = value.value
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "..." if value is ... else json.dumps(value, sort_keys=True, default=str)


def choices(annotation):
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    if isinstance(annotation, type) and issubclass(annotation, Enum):
        return list(annotation)
    return [choice for part in get_args(annotation) for choice in choices(part)]


def field_facts(prefix, field):
    yield prefix
    if field.is_required():
        yield f"{prefix} required"
    elif field.default_factory in (None, list, dict):  # any other may depend on the machine
        yield f"{prefix} default {spell(field.get_default(call_default_factory=True))}"
    for choice in choices(field.annotation):
        yield f"{prefix} may be {spell(choice)}"

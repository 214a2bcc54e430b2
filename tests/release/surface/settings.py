"""The environment variables."""

from importlib import import_module

from reach_mq.settings import Settings
from tests.release.surface.values import field_facts


def facts():
    import_module("reach_mq.server.app")  # the gateway has settings of its own
    for model in _family(Settings):
        for name, field in model.model_fields.items():
            yield from field_facts(f"environment: {model.model_config['env_prefix']}{name.upper()}", field)
    yield f"environment: also read from {Settings.model_config['env_file']}"


def _family(model):
    if model.__module__.startswith("reach_mq."):
        yield model
        for child in model.__subclasses__():
            yield from _family(child)

"""Holds a `group_by` against the params, since a typo would leave every task in no group."""

from __future__ import annotations

from reach_mq.protocol.errors import ConfigError, did_you_mean
from reach_mq.protocol.json_schema import Schema, alternatives
from reach_mq.protocol.meta import is_private


def check_group_by(capability: str, group_by: str, schema: Schema) -> None:
    wrong, names = f"`{capability}` cannot be grouped by `{group_by}`", group_by.split(".")
    if not all(name and name == name.strip() for name in names):
        raise ConfigError(f'{wrong}. Give a param, a dotted path such as "order.customer", or "meta.tenant".')
    if names[0] == "meta" and len(names) > 1:
        if is_private(names[1]):
            raise ConfigError(
                f"{wrong}: a group's name is shown, and a key that starts with `_` must not be."
            )
        return
    choices = [schema]
    for name in names:
        choices = [each for choice in choices for each in alternatives(choice, schema)]
        if any(_is_open(choice) for choice in choices):
            return
        known = [key for choice in choices for key in choice.get("properties", {})]
        if name not in known:
            hint = did_you_mean(name, known) or f" There is: {', '.join(known) or 'nothing'}."
            key = "tenant" if name == "meta" else name
            meta = f' For the caller\'s meta, write "meta.{key}".' if len(names) == 1 else ""
            raise ConfigError(f"{wrong}: its params have no `{name}` there.{hint}{meta}")
        choices = [choice["properties"][name] for choice in choices if name in choice.get("properties", {})]


def _is_open(schema: Schema) -> bool:
    """Whether it may have keys that it does not name."""
    is_object = schema.get("type", "object") == "object"
    return is_object and bool(schema.get("additionalProperties", "properties" not in schema) is not False)

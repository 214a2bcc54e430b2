"""The key of a step whose parent runs again with other params. Rules like those of `rules.py`.

Such a step keeps its first key wherever it can. It gets another only if that key would answer it with
the result for other params. The task that holds the first key remembers which variant of the parent got which.
"""

from __future__ import annotations

from reach_mq.protocol.messages import Request
from reach_mq.protocol.names import digest
from reach_mq.store.records import Ledger, Record, Variant
from reach_mq.store.retention import holder_of, rewrite


def key_for(ledger: Ledger, step: Request) -> str:
    """`step` comes with its first key."""
    if not (first := holder_of(ledger, (step.capability, step.key))):
        return step.key
    variant, given = _parents_variant(step), first.step_keys or [([], step.key)]
    for earlier_variant, key in given:
        if earlier_variant == variant:
            return key  # other params are only reworded, as between any two attempts
    key = _choose(ledger, step, [key for earlier, key in given if _precedes(earlier, variant)])
    first.step_keys = [*given, (variant, key)]
    rewrite(ledger, first)
    return key


def take_over(record: Record, step: Request, holder: Record | None) -> None:
    """Fill in the record of a step that is about to hold its key. The caller saves it."""
    record.step_digest = digest(step.params)
    if holder:
        record.step_keys = holder.step_keys
    elif not record.step_keys and (variant := _parents_variant(step)):
        record.step_keys = [(variant, step.key)]


def _choose(ledger: Ledger, step: Request, earlier_keys: list[str]) -> str:
    if not earlier_keys:
        return step.key  # it was used by another attempt, and not by this one
    params = digest(step.params)
    holders = {key: holder_of(ledger, (step.capability, key)) for key in earlier_keys}
    for key, holder in holders.items():
        # A 0.1.0 worker notes no digest.
        if holder and holder.step_digest in (params, None):
            return key
    for key, holder in holders.items():
        # After a failure the step runs again under that key. After an unknown outcome it is barred.
        if not holder or not (holder.success or (holder.owner and holder.repeatable)):
            return key
    return digest(step.key, _parents_variant(step))


def _parents_variant(step: Request) -> Variant:
    return (step.variant or [])[:-1]


def _precedes(one: Variant, other: Variant) -> bool:
    """Variants have no leading zeros, so they compare as numbers do."""
    return (len(one), one) < (len(other), other)

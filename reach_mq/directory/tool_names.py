"""Names for capabilities that every provider of models accepts: 64 letters, digits, `_` and `-`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection

from reach_mq.protocol.names import digest

LONGEST = 64


def tool_names(capabilities: Collection[str]) -> dict[str, str]:
    """By capability. `text.summarize` is `text_summarize`, unless that is unfit or another's too."""
    uses = Counter(map(underscored, capabilities))
    names = {}
    for capability in capabilities:
        name = underscored(capability)
        is_own = name == capability or uses[name] == 1
        is_fit = len(name) <= LONGEST and _begins_well(name)
        names[capability] = name if is_own and is_fit else marked(capability)
    return names


def underscored(capability: str) -> str:
    return capability.replace(".", "_")


def marked(capability: str) -> str:
    """It depends on no other capability. No capability has a capital letter, so none can take this name."""
    name, mark = underscored(capability), f"_X{digest('tool', capability)[:8]}"
    return (name if _begins_well(name) else f"_{name}")[: LONGEST - len(mark)] + mark


def _begins_well(name: str) -> bool:
    return name[0].isalpha() or name[0] == "_"  # Gemini takes nothing else

"""The commands of `reach`, with their arguments and flags."""

from typing import get_type_hints

from typer.main import get_command

from reach_mq.cli.app import app
from tests.release.surface.values import choices, spell


def facts():
    return _command("reach", get_command(app))


def _command(owner, command):
    yield f"{owner}: command"
    # By duck typing and annotations, since typer's own classes differ between its versions.
    hints = get_type_hints(command.callback) if command.callback else {}
    arguments = [p for p in command.params if p.param_type_name == "argument"]
    for place, argument in enumerate(arguments, 1):
        yield from _parameter(f"{owner}: argument {place}", argument, hints)
    for option in command.params:
        if option not in arguments and not option.hidden:
            for flag in (*option.opts, *option.secondary_opts):
                yield f"{owner}: {flag} takes {'no value' if option.is_flag else 'a value'}"
                yield from _parameter(f"{owner}: {flag}", option, hints)
    for name, child in getattr(command, "commands", {}).items():
        if not child.hidden:
            yield from _command(f"{owner} {name}", child)


def _parameter(prefix, parameter, hints):
    if parameter.param_type_name == "argument":
        yield prefix
    if parameter.required:
        yield f"{prefix} required"
    elif isinstance(default := parameter.default, str | int | float) and default is not False:
        yield f"{prefix} default {spell(default)}"
    if parameter.multiple or parameter.nargs == -1:
        yield f"{prefix} repeats"
    for choice in choices(hints.get(parameter.name)):
        yield f"{prefix} may be {spell(choice)}"

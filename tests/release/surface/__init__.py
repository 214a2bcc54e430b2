"""Describes what is public today, one fact a line. No line quotes an annotation or a help text."""

from tests.release.surface import cli, errors, http, ids, outward, python, settings, topology, wire

SURFACES = {
    module.__name__.rpartition(".")[2]: module.facts
    for module in (python, settings, cli, http, topology, wire, ids, errors, outward)
}

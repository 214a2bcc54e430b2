"""Reads a file that holds a manifest or a workflow."""

from __future__ import annotations

from pathlib import Path

from reach_mq.agents.agent import Agent
from reach_mq.manifest.build import file_agent
from reach_mq.manifest.document import Document, Finding
from reach_mq.manifest.model import Manifest
from reach_mq.workflows import structure
from reach_mq.workflows.model import Workflow
from reach_mq.workflows.run import workflow_agent


def load_agent(path: Path) -> Agent:
    """The agent that the file describes. Raises ConfigError, with file, line and key."""
    document = Document.read(path)
    definition = read_definition(document)
    if isinstance(definition, Manifest):
        return file_agent(definition, document)
    with document.blame():
        return workflow_agent(definition, document)


def read_definition(document: Document) -> Manifest | Workflow:
    if not isinstance(document.data, dict):
        found = (
            "The file is empty" if document.data is None else "The file is no mapping of `key: value` pairs"
        )
        expected = "A manifest has `name` and `route_key`; a workflow has `workflow` and `nodes`."
        raise document.refusal([Finding((), f"{found}. {expected}")])
    if not document.data.keys() & {"workflow", "nodes"}:
        return document.validate(Manifest)
    workflow = document.validate(Workflow)
    if errors := structure.errors(workflow):
        raise document.refusal(errors)
    return workflow

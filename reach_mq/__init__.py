"""A RabbitMQ worker fabric for AI agents."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from reach_mq.agents.agent import Agent
    from reach_mq.agents.budget import Budget
    from reach_mq.agents.context import Context
    from reach_mq.agents.sync_context import SyncContext
    from reach_mq.client.client import Client
    from reach_mq.client.remote import Call, remote
    from reach_mq.client.sync import SyncClient, SyncTask
    from reach_mq.client.task import Task
    from reach_mq.client.tools import SyncTool, Tool
    from reach_mq.directory.views import Capability, Instance
    from reach_mq.files.file import File
    from reach_mq.protocol.errors import (
        ConfigError,
        Fail,
        ReachError,
        Retry,
        StepError,
        Unavailable,
        WaitTimeout,
    )
    from reach_mq.protocol.messages import ErrorInfo, Reply, Route, Status, TaskError, Update, Wait
    from reach_mq.worker.worker import Worker
else:
    # Each name is imported on first use, so that a producer never loads the worker's code.
    _HOMES = {
        "client.client": ["Client"],
        "client.remote": ["Call", "remote"],
        "client.sync": ["SyncClient", "SyncTask"],
        "client.task": ["Task"],
        "client.tools": ["SyncTool", "Tool"],
        "directory.views": ["Capability", "Instance"],
        "files.file": ["File"],
        "protocol.errors": [
            "ConfigError",
            "Fail",
            "ReachError",
            "Retry",
            "StepError",
            "Unavailable",
            "WaitTimeout",
        ],
        "protocol.messages": ["ErrorInfo", "Reply", "Route", "Status", "TaskError", "Update", "Wait"],
        "agents.agent": ["Agent"],
        "agents.budget": ["Budget"],
        "agents.context": ["Context"],
        "agents.sync_context": ["SyncContext"],
        "worker.worker": ["Worker"],
    }

    def __getattr__(name: str) -> object:
        for home, names in _HOMES.items():
            if name in names:
                value = globals()[name] = getattr(import_module(f"reach_mq.{home}"), name)
                return value
        raise AttributeError(f"module 'reach_mq' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Agent",
    "Budget",
    "Call",
    "Capability",
    "Client",
    "ConfigError",
    "Context",
    "ErrorInfo",
    "Fail",
    "File",
    "Instance",
    "ReachError",
    "Reply",
    "Retry",
    "Route",
    "Status",
    "StepError",
    "SyncClient",
    "SyncContext",
    "SyncTask",
    "SyncTool",
    "Task",
    "TaskError",
    "Tool",
    "Unavailable",
    "Update",
    "Wait",
    "WaitTimeout",
    "Worker",
    "remote",
]

"""The waits of a call's task, as questions for the host's user.

No tool answers one, or a model could approve its own call.
"""

from __future__ import annotations

from dataclasses import dataclass

from mcp import types

from reach_mq.client.backend import Backend
from reach_mq.client.gateway import GatewayBackend
from reach_mq.client.signals import TOO_LATE, question_of, wait_key
from reach_mq.protocol.errors import ReachError
from reach_mq.protocol.messages import Wait
from reach_mq.server.mcp import forms
from reach_mq.server.visitor import Visitor


@dataclass(frozen=True)
class Questions:
    backend: Backend
    visitor: Visitor | None
    task_id: str

    async def open(self) -> dict[str, Wait]:
        """Those of the task and its descendants that the token may answer in a form, by their keys."""
        waits = list(filter(forms.fits_a_form, await self.backend.track(self.task_id).waits()))
        if self.visitor:
            waits = await self.visitor.may_answer(waits)
        elif isinstance(gateway := self.backend, GatewayBackend):
            waits = [wait for wait in waits if wait in await gateway.track(wait.task_id).waits_to_answer()]
        return {wait_key(wait): wait for wait in waits}

    async def answer(self, key: str, answer: types.ElicitResult) -> str | None:
        """Gives what is wrong with the answer, if anything. One that comes too late changes nothing."""
        if not (wait := (await self.open()).get(key)):
            return None
        if answer.action != "accept":
            await (
                self.visitor.cancel(self.task_id)
                if self.visitor
                else self.backend.track(self.task_id).cancel()
            )
            return None
        data = forms.data_from(wait, answer.content or {})
        try:
            if self.visitor:
                await self.visitor.signal(wait.task_id, wait.name, data)
            else:
                await self.backend.track(wait.task_id).signal(wait.name, data)
        except ReachError as error:
            if error.code == "invalid_params":
                return error.message
            if error.code not in TOO_LATE:
                raise
        return None


def request_for(wait: Wait, problem: str | None = None) -> types.ElicitRequest:
    message = question_of(wait) + (f"\n\n{problem}" if problem else "")
    return types.ElicitRequest(
        params=types.ElicitRequestFormParams(message=message, requested_schema=forms.form_for(wait))
    )

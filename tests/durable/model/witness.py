"""Sees what handlers do and what the store saves, and notes each promise that is broken."""

import asyncio
import time
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass

from reach_mq.store.journal import STEP
from tests.durable.model.programs import Child, Step, Together, Undo, places


@dataclass
class Execution:
    """Of a step, an undo, a plain child, or a durable handler."""

    number: int
    task_id: str
    process: object
    outcome: str | None = None
    over: bool = False
    forgiven: bool = False

    @property
    def runs(self):
        # A worker that was frozen may have lost its claim, and nothing can stop it before it finds out.
        return not self.over and self.process.alive and not self.process.was_frozen


class Witness:
    def __init__(self, program):
        found = list(places(program))
        self.parts = {name: part for name, part, _ in found}
        self.program_of = {name: owner for name, _, owner in found}
        self.bodies = {"p": program} | {n: p.body for n, p in self.parts.items() if isinstance(p, Child)}
        self.broken, self.log = [], []
        self.executions = defaultdict(list)
        self.records, self.name_of = {}, {}  # by task id: as last saved, and the name in its params
        self.finished, self.values, self.standing, self.raised = set(), {}, {}, set()
        self.answers, self.accepted, self.sleeps = defaultdict(dict), {}, {}
        self.undos, self.called = defaultdict(list), defaultdict(list)  # by program
        self.streams, self.too_late = [], set()
        self.mishaps = 0
        self.stops = 0  # how many workers were told to stop, which may cut an undo short

    def note(self, *words):
        self.log.append(f"{time.monotonic():8.3f} {' '.join(map(str, words))}")

    def expect(self, condition, problem):
        if not condition:
            self.note("BROKEN:", problem)
            self.broken.append(problem)

    def tasks_of(self, name):
        return [each for each in self.records.values() if self.name_of.get(each.task_id) == name]

    # What the store tells.

    def saved(self, record):
        before, self.records[record.task_id] = self.records.get(record.task_id), record.copy()
        name = self.name_of.get(record.task_id)
        if not before or before.status != record.status:
            error = record.reply and record.reply.error
            self.note(name, record.task_id[-6:], record.status, error.code if error else "")
        if before and before.reply:
            self.expect(before.reply == record.reply, f"{name} has ended twice")
        if not before and record.capability == "undo":
            self._undo_is_called(name)

    def journaled(self, entry):
        if entry.startswith(STEP):
            self.finished.add(entry.removeprefix(STEP))

    def _undo_is_called(self, name):
        program = self.program_of[name]
        self.expect(name not in self.called[program], f"the undo {name} is called twice")
        self.expect(not any(each.success for each in self.tasks_of(program)), f"{name} undoes a success")
        self.expect(not any(each.doubt for each in self.tasks_of(program)), f"{name} undoes an unknown")
        for other in [program, *(each for each, owner in self.program_of.items() if owner == program)]:
            self.expect(not any(each.runs for each in self.executions[other]), f"{other} runs beside {name}")
            if other not in (program, name):
                children = self.tasks_of(other)
                self.expect(all(each.reply for each in children), f"{other} has not ended before {name}")
                of_child = [each for undo in self.called[other] for each in self.tasks_of(undo)]
                self.expect(all(each.reply for each in of_child), f"{other} is being undone beside {name}")
        self.called[program].append(name)

    # What handlers tell.

    @contextmanager
    def executing(self, name, ctx):
        earlier, part = self.executions[name], self.parts.get(name)
        execution = Execution(len(earlier), ctx.task_id, asyncio.get_running_loop())
        self.note(name, "begins in", ctx.task_id[-6:], "on", execution.process.name)
        step = part.body if isinstance(part, Child) else part
        if isinstance(step, Step) and not step.repeatable and earlier:
            may = earlier[-1].outcome in ("fail", "retry") or earlier[-1].forgiven
            self.expect(may or execution.process.was_frozen, f"the unrepeatable {name} starts again")
        if execution.runs:
            self.expect(name not in self.finished, f"the finished {name} runs again")
            self.expect(not any(each.runs for each in earlier), f"{name} runs twice at once")
            self.expect(not any(each.success for each in self.tasks_of(name)), f"{name} runs after success")
            for undone in (name, self.program_of.get(name)):
                self.expect(isinstance(part, Undo) or not self.called[undone], f"{name} runs after an undo")
        earlier.append(execution)
        try:
            yield execution
        finally:
            execution.over = True
            self.note(name, "stops", execution.outcome or "")

    def forgive(self):
        """A person has said that whatever is unknown has not happened."""
        for executions in self.executions.values():
            for execution in executions:
                execution.forgiven = True

    def is_first(self, name):
        return name not in self.raised and not self.raised.add(name)

    def got(self, name, use, what, failed):
        self.note(name, "use", use, "gives", what)
        if asyncio.get_running_loop().was_frozen:
            return
        stands = self.standing.get((name, use), what)
        self.expect(stands == what, f"the failure of {name} stood, and has changed: {stands}, {what}")
        if not failed:
            self.expect(self.values.setdefault(name, what) == what, f"{name} gives two values")

    def went_on_from(self, failures):
        if not asyncio.get_running_loop().was_frozen:
            self.standing |= {(name, use): what for name, use, what in failures}

    def began_sleep(self, name):
        self.sleeps.setdefault(name, time.time())

    def woke(self, name, seconds):
        self.expect(time.time() >= self.sleeps[name] + seconds, f"{name} wakes early")

    def answered(self, name, use, data):
        """None is a timeout."""
        self.note(name, "use", use, "is answered with", data)
        self.expect(self.answers[name].setdefault(use, data) == data, f"{name} has two winners")

    def accept(self, name, data, early_for):
        """`early_for` is the task that it was sent to, if no task with its key had begun."""
        may_wait_again = self.parts[name].uses > 1
        self.expect(name not in self.too_late or may_wait_again, f"{name} is taken after it has timed out")
        self.accepted.setdefault(name, {})[data] = early_for

    def registered(self, name):
        if name not in (known := self.undos[self.program_of[name]]):
            known.append(name)

    def streamed(self, name, chunks):
        self.streams.append((name, chunks))

    # What must hold in the end.

    def check_chunks(self, name, chunks, result):
        self.expect(result != "swallowed", f"{name} has ended with what it returned when it was stopped")
        expected = result["chunks"] if result != "swallowed" else []
        # Those of a finished step may stand although the step around it has failed.
        given_up = [n for n, part in self.parts.items() if isinstance(part, Step) and n not in self.values]
        within = {f"{n}.{i}" for n in given_up for i in range(len(self.parts[n].inner))} & self.finished
        chunks = [each for each in chunks if str(each).partition("#")[0] not in within or each in expected]
        if any(isinstance(p, Together) and self.program_of[n] == name for n, p in self.parts.items()):
            chunks, expected = sorted(chunks, key=str), sorted(expected)
        # A reader that has had no chunk gets the result in their place.
        self.expect(chunks in (expected, [result]), f"a reader of {name} has {chunks}, not {expected}")

    def check_the_end(self):
        for name, chunks in self.streams:
            result = next(each.success.result for each in self.tasks_of(name) if each.success)
            self.check_chunks(name, chunks, result)
        for name, data in self.accepted.items():
            answers = self.answers[name]
            self.expect({None, *data} >= set(answers.values()), f"{name} got what nobody was told of")
            # Until a task of the key has begun, nobody can know that another will.
            sure = [
                each
                for each, task_id in data.items()
                if not task_id or self.records[task_id].origin == task_id
            ]
            self.expect(len(sure) <= 1, f"two signals {name} were accepted")
            timed_out = max(self.parts[name].uses, 1) - 1 in {use for use in answers if answers[use] is None}
            self.expect(
                not (sure and timed_out), f"the signal {name} was accepted, and its wait has timed out"
            )
        for name, answers in self.answers.items():
            self.expect(name in self.accepted or not any(answers.values()), f"{name} got a refused signal")
        for program, registered in list(self.undos.items()):
            self._check_undos(program, registered)

    def _check_undos(self, program, registered):
        called = [name for name in self.called[program] if name in registered]
        if any(each.success for each in self.tasks_of(program)):
            self.expect(not self.called[program], f"{program} was undone, and has succeeded")
            return
        self.expect(set(called) == set(registered), f"of the undos {registered}, {called} were called")
        in_turn = [name for name in registered if not self.is_in_a_branch(name)]
        self.expect([name for name in called if name in in_turn] == in_turn[::-1], "undos are out of order")
        for name in called:
            crashed = any(each.crashes for each in self.tasks_of(name))
            self.expect(len(self.executions[name]) == 1 or crashed or self.stops, f"{name} has not run once")

    def is_in_a_branch(self, name):
        branching = (n for n, part in self.parts.items() if isinstance(part, Together))
        return any(
            name.startswith(f"{n}.") and self.program_of[n] == self.program_of[name] for n in branching
        )

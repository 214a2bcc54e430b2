"""Which chunks a durable task's readers have, as that follows from its updates. Pure."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable

from reach_mq.protocol.messages import Update
from reach_mq.store.journal import Checkpoint

Chunk = tuple[str | None, int]  # its step, and its update's number
OF_ANOTHER_VERSION = "\n"  # no step has this name, so the chunks of a run that was not durable are taken back


class Standing:
    """The chunks up to `checkpoint` stand for good. Those in `tail` could still be taken back."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.tail: list[Chunk] = []
        self.in_tail: Counter[str | None] = Counter()
        #: How many chunks each step has that has finished since the checkpoint.
        self.finished: dict[str, int] = {}

    @property
    def chunks(self) -> int:
        return self.checkpoint.chunks + len(self.tail)

    @property
    def outside_steps(self) -> int:
        return self.checkpoint.outside_steps + self.in_tail[None]

    def apply(self, update: Update) -> None:
        checkpoint, step = self.checkpoint, update.step if update.durable else OF_ANOTHER_VERSION
        if update.kind == "chunk" and (step or self.tail):
            self.tail.append((step, update.seq))
            self.in_tail[step] += 1
        elif update.kind == "chunk":
            checkpoint.chunks += 1
            checkpoint.outside_steps += 1
        elif update.kind == "rewind":
            if update.data < checkpoint.chunks:  # see `Checkpoint.void_from`
                checkpoint.chunks = checkpoint.outside_steps = update.data
            self.in_tail -= Counter(step for step, _ in self.tail[update.data - checkpoint.chunks :])
            del self.tail[update.data - checkpoint.chunks :]
        if not self.tail:
            checkpoint.seq = update.seq

    def before_first(self, is_void: Callable[[str], bool]) -> int:
        """How many chunks come before the first of such a step."""
        void = (index for index, (step, _) in enumerate(self.tail) if step and is_void(step))
        return self.checkpoint.chunks + next(void, len(self.tail))

    def before_outside_steps(self, count: int) -> int:
        """How many chunks stand if only so many of those outside steps do. No step may be in the checkpoint."""
        if count < self.checkpoint.outside_steps:
            return count
        places = [index for index, (step, _) in enumerate(self.tail) if not step]
        void = places[count - self.checkpoint.outside_steps :]
        return self.checkpoint.chunks + (void[0] if void else len(self.tail))

    def move_checkpoint(self, seq: int, steps: int) -> None:
        """To the end, unless a chunk could still be taken back or has yet to be sent again."""
        if any(self.in_tail[step] < total for step, total in self.finished.items()):
            return
        if any(step and step not in self.finished for step in self.in_tail):
            return
        checkpoint = self.checkpoint
        checkpoint.chunks, checkpoint.outside_steps = self.chunks, self.outside_steps
        checkpoint.seq, checkpoint.steps = seq, steps
        self.tail, self.in_tail, self.finished = [], Counter(), {}

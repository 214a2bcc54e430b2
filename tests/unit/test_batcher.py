"""Work that shares one call."""

import asyncio

from reach_mq.background import Batcher


async def test_what_is_asked_together_is_answered_by_one_call():
    calls = []

    async def double(numbers):
        calls.append(numbers)
        if 0 in numbers:
            raise ZeroDivisionError
        return [2 * number for number in numbers]

    together = Batcher(double, most=3)
    assert await asyncio.gather(*map(together.ask, range(1, 6))) == [2, 4, 6, 8, 10]
    failures = await asyncio.gather(*map(together.ask, range(5)), return_exceptions=True)
    assert {type(failure) for failure in failures} == {ZeroDivisionError}
    assert await together.ask(7) == 14
    assert calls == [[1, 2, 3], [4, 5], [0, 1, 2], [7]]

"""The slips that people make in Python with groups, budgets and schedules, and what they are told."""

from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest
from typer.testing import CliRunner

from reach_mq import Agent, Budget, ConfigError, Context
from reach_mq.agents.budget import Spent
from reach_mq.cli.app import app
from reach_mq.store import budgets
from reach_mq.testing import fake_context

MODEL = Budget("model", tokens="1000/m", token_s=None)


async def test_a_unit_that_is_nearly_a_limited_one_is_warned_of_once(caplog):
    for _ in range(2):
        async with fake_context().spend(MODEL, tokns=5000, input_tokens=1, token_s=1, tokens=1):
            pass
    (warning,) = caplog.messages
    assert "`tokns` has no limit. Did you mean `tokens`?" in warning


async def test_a_block_that_is_misused_names_the_right_way():
    spent = fake_context().spend(MODEL)
    with pytest.raises(TypeError, match="async with"), spent:
        pass
    with pytest.raises(TypeError, match="async with"):
        await spent
    with pytest.raises(AttributeError, match=r'spent\["tokens"\] ='):
        spent.tokens = 5
    with pytest.raises(KeyError, match="an estimate"):
        spent["tokens"] += 5


async def test_a_pause_takes_whatever_retry_after_may_hold():
    class Spender:
        async def pause(self, budget, seconds):
            pauses.append(seconds)

    spent, pauses = Spent(Spender(), MODEL, {}), []
    for header in (None, "7", format_datetime(datetime.now(UTC) + timedelta(hours=1), usegmt=True)):
        await spent.pause(header)
    assert pauses == [1, 7, pytest.approx(3600, abs=120)]
    with pytest.raises(ConfigError, match="Retry-After"):
        await spent.pause("soon")


async def test_a_task_that_times_out_on_a_budget_names_it(site):
    @site.agent.capability("job")
    async def job(ctx: Context):
        async with ctx.spend(MODEL):
            pass

    await site.start()
    await site.store.change(budgets.pause, "model", 600)
    reply = await site.run(expires=2)
    assert "the budget `model`" in reply.error.message


@pytest.mark.parametrize(
    ("options", "told"),
    [
        ({"cron": "@daily", "every": 5}, "has both"),
        ({"params": "0 9 * * *"}, 'cron="0 9'),
        ({"cron": "0 9 * * fri-mon"}, "sun-sat"),
        ({"cron": "@daily", "timezone": "PST"}, "as in `Europe/Oslo`"),
    ],
)
def test_a_wrong_schedule(options, told):
    with pytest.raises(ConfigError, match=told):
        Agent("a").schedule("job", **options)


SCHEDULED = """
from reach_mq import Agent

agent = Agent("a")
agent.schedule("report", {"cty": "Oslo"}, every=3)

@agent.capability("report")
def report(city: str): ...
"""


def test_check_refuses_a_schedule_that_a_worker_would(tmp_path):
    (tmp_path / "misscheduled.py").write_text(SCHEDULED)
    done = CliRunner().invoke(app, ["check", str(tmp_path / "misscheduled.py")])
    assert done.exit_code != 0
    assert "could never run" in f"{done.output} {done.exception}"

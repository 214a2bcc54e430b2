"""Compare task queues on a private RabbitMQ: one producer, one worker and a 200-byte echo.

Workloads: rpc (round trips, --window in flight), fire (submit without a reply, until the queue is drained),
seq (one call at a time), and steps and many_steps (durable runs on a PostgreSQL that syncs, one and 64 at once).
The contenders take turns within each round, and each figure is the median of the rounds.
Trust the ratios within one run, on a machine that does nothing else.

A contender is a module of benchmarks/peers/contenders with any of its options, as in celery:pool=prefork.
Those that use asyncio run on uvloop, unless given loop=asyncio; reach:cli's worker is the command as it is.
"""

import argparse
import json
import os
import sys
import tempfile
from contextlib import ExitStack

from benchmarks.peers import report
from benchmarks.peers.trial import HERE, TrialFailed, install, needs_postgres, run_trial
from tests.support import Broker, Postgres, Redis

CONTENDERS = (
    "reach,faststream,celery,raw_aio_pika,taskiq,dramatiq,"
    "reach:redis,reach:quorum,reach:cli,reach:postgres,dbos,dbos:async"
)
WORKLOADS = "seq,rpc,fire,steps,many_steps"


def listed(text):
    return [part.strip() for part in text.split(",")]


def parse():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--only", type=listed, default=CONTENDERS, help="default: %(default)s")
    parser.add_argument("--workloads", type=listed, default=WORKLOADS, help="default: %(default)s")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=2, help="the longest that a workload publishes")
    parser.add_argument("--tasks", type=int, default=50_000, help="the most that a workload publishes")
    parser.add_argument("--window", type=int, default=128, help="tasks in flight, and the worker's prefetch")
    parser.add_argument("--json", action="store_true", help="print the medians and every trial as JSON")
    options = parser.parse_args()
    modules = sorted(path.stem for path in (HERE / "contenders").glob("[a-z]*.py"))
    for given, known in (
        ([name.partition(":")[0] for name in options.only], modules),
        (options.workloads, listed(WORKLOADS)),
    ):
        if unknown := set(given) - set(known):
            parser.error(f"there is no `{min(unknown)}`; choose from {', '.join(known)}")
    if min(options.rounds, options.seconds, options.tasks, options.window) <= 0:
        parser.error("--rounds, --seconds, --tasks and --window must be above 0")
    return options


def main():
    options = parse()
    install()
    settings = {name: getattr(options, name) for name in ("workloads", "seconds", "tasks", "window")}
    trials, failures = {}, []
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        broker = stack.enter_context(Broker(f"{folder}/rabbitmq"))
        wants_redis = any("redis" in name.split(":") for name in options.only)
        redis = stack.enter_context(Redis(f"{folder}/redis")) if wants_redis else None
        postgres = None
        if any(map(needs_postgres, options.only)):
            postgres = stack.enter_context(Postgres(f"{folder}/postgres", {"fsync": "on"}))
        for number in range(1, options.rounds + 1):
            for name in options.only:
                print(f"round {number}: {name} (load {os.getloadavg()[0]:.1f})", file=sys.stderr)
                try:
                    result = run_trial(name, settings, broker, redis, postgres)
                except TrialFailed as error:
                    failures.append(f"{name}, round {number}: {error}")
                else:
                    trials.setdefault(name, []).append(result)
    results = {name: report.medians(runs) for name, runs in trials.items()}
    if options.json:
        print(json.dumps({"medians": results, "trials": trials, "failures": failures}, indent=1))
    else:
        print(report.markdown(results))
    sys.exit("\n".join(failures) or 0)


if __name__ == "__main__":
    main()

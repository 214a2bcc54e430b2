"""Quality and speed of routing by meaning, on every `reach router eval` file in a folder.

python benchmarks/routing.py FOLDER [--model NAME] [--only PATTERN]
"""

import argparse
import statistics
import time
from pathlib import Path

from threadpoolctl import threadpool_limits

from reach_mq.protocol.errors import ReachError
from reach_mq.semantic import Router
from reach_mq.semantic.evaluation import Suite, evaluate

SHARES = ("accuracy", "routed_right", "out_of_scope_refused", "left_whole", "exact_set", "several_exact_set")
TIMES = ("build s", "query ms (p50 / p99)", "with split")


def latency(router: Router, suite: Suite, *, split: bool) -> str:
    times = []
    for case in suite.cases:
        start = time.perf_counter()
        router.route(case.text, split)
        times.append(1000 * (time.perf_counter() - start))
    return f"{statistics.median(times):.1f} / {sorted(times)[int(len(times) * 0.99)]:.1f}"


def measure(path: Path, model: str | None) -> list[str]:
    suite = Suite.read(path)
    start = time.perf_counter()
    router = suite.router(model)
    built = time.perf_counter() - start
    report = evaluate(suite, router)
    shares = [getattr(report, name) for name in SHARES]
    return [
        path.stem,
        str(len(suite.capabilities)),
        str(len(suite.cases)),
        *(f"{share.percent:.1f}" if share else "" for share in shares),
        f"{built:.1f}",
        latency(router, suite, split=False),
        latency(router, suite, split=True),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--only", default="*", help="a pattern for file names, such as '*zh*'")
    options = parser.parse_args()
    paths = sorted(path for path in options.folder.glob(options.only) if path.suffix == ".json")
    if not paths:
        parser.error(f"no .json file in {options.folder} matches {options.only}")

    columns = ["file", "capabilities", "cases", *SHARES, *TIMES]
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    with threadpool_limits(1):
        for path in paths:
            try:
                print("|", " | ".join(measure(path, options.model)), "|", flush=True)
            except ReachError as error:
                parser.exit(2, f"{error}\n")


if __name__ == "__main__":
    main()

"""The figures as Markdown, and how they stand against the targets."""

import operator
import statistics

TITLES = {
    "rpc": "Round trips",
    "fire": "Submit to drained",
    "seq": "One call at a time",
    "steps": "Durable steps, one run",
    "many_steps": "Durable steps, 64 runs at once",
    "idle": "Idle worker and imports",
}
COLUMNS = {
    "tasks": "tasks",
    "per_s": "a second",
    "p50_ms": "median ms",
    "p99_ms": "p99 ms",
    "producer_us": "producer CPU µs",
    "worker_us": "worker CPU µs",
    "broker_us": "broker CPU µs",
    "redis_us": "Redis CPU µs",
    "rss_mib": "worker MiB",
    "load_ms": "loading library and handler, ms",
    "import_ms": "importing the client, ms",
}
COMPARISONS = {"≥": operator.ge, "≤": operator.le, "<": operator.lt}
# The workload, its figure, the peer that it is divided by, and the bound.
TARGETS = {
    "Round trips a second, to FastStream": ("rpc", "per_s", "faststream", "≥", 3.5),
    "Round trips a second, to Celery": ("rpc", "per_s", "celery", "≥", 6),
    "Submit to drained, to FastStream": ("fire", "per_s", "faststream", "≥", 2),
    "One call's median time, to FastStream": ("seq", "p50_ms", "faststream", "≤", 0.83),
    "Steps a second in one run, to DBOS": ("steps", "per_s", "dbos", "≥", 1.5),
    "Steps a second in 64 runs, to DBOS": ("many_steps", "per_s", "dbos", "≥", 3),
    "Idle worker, MiB": ("idle", "rss_mib", None, "<", 60),
    "Importing the client, to FastStream": ("idle", "import_ms", "faststream", "≤", 0.5),
}


def medians(trials):
    return {
        workload: {key: statistics.median(trial[workload][key] for trial in trials) for key in row}
        for workload, row in trials[0].items()
    }


def markdown(results):
    sections = [_figures(results, workload) for workload in TITLES]
    return "\n\n".join(filter(None, [*sections, _targets(results)]))


def _figures(results, workload):
    rows = {name: result[workload] for name, result in results.items() if workload in result}
    keys = [key for key in COLUMNS if any(key in row for row in rows.values())]
    cells = [[name, *(_number(key, row.get(key)) for key in keys)] for name, row in rows.items()]
    return _table([TITLES[workload], *(COLUMNS[key] for key in keys)], cells)


def _number(key, value):
    return "" if value is None else f"{value:,.{2 if key in ('p50_ms', 'p99_ms') else 0}f}"


def _targets(results):
    """The targets are for the defaults. The variants' ratios stand beside them."""
    ours = [name for name in results if name.partition(":")[0] == "reach"]
    rows = []
    for title, (workload, key, peer, sign, bound) in TARGETS.items():
        figures = {name: result.get(workload, {}).get(key) for name, result in results.items()}
        if peer == "dbos":  # It is held to the faster of its two styles, and ours to PostgreSQL.
            figures[peer] = max(figures.get(peer) or 0, figures.get("dbos:async") or 0)
        judged = figures.get("reach:postgres" if peer == "dbos" else "reach")
        base, unit = (figures.get(peer), "×") if peer else (1, "")
        if not base or not any(figures[name] for name in ours):
            continue
        cells = [f"{figures[name] / base:.2f}{unit}" if figures[name] else "" for name in ours]
        met = judged and COMPARISONS[sign](judged / base, bound)
        verdict = "" if met is None else "met" if met else "MISSED"
        rows.append([title, f"{sign} {bound}{unit}", verdict, *cells])
    return _table(["Target", "bound", "with the defaults", *ours], rows)


def _table(columns, rows):
    lines = [columns, ["---"] * len(columns), *rows] if rows else []
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)

"""The figures of a chaos run, and their table in docs/internals/chaos.md."""

from collections import Counter

from tests.faults import audit, durable_audit, durable_tasks, memory_audit, sharing_audit


def summarise(journal):
    def count(field, event, **facts):
        return dict(Counter(entry[field] for entry in journal.read(event, **facts)))

    restarts = [seconds for _, seconds in audit.restart_times(journal.read())]
    return {
        "tasks": len(journal.read("submitted")),
        "in_transactions": len(journal.read("submitted", transaction=True)),
        "faults": count("name", "fault"),
        "outcomes": count("outcome", "reply", witness="store"),
        "submits_repeated": count("code", "refused"),
        "runs": len(journal.read("start")),
        "effects_repeated": len(journal.read("end")) - len(count("key", "end")),
        "replies_repeated": len(journal.read("reply", witness="topic"))
        - len(count("task", "reply", witness="topic")),
        "restarts_timed": len(restarts),
        "slowest_restart": round(max(restarts, default=0), 1),
        "durable": durable_audit.figures(journal.read(), durable_tasks.KINDS),
        "sharing": sharing_audit.figures(journal.read()),
        "memory": memory_audit.by_quarter(journal.read()),
        "violations": {
            check: [f"{len(found)} in all", *found[:5]]
            for check, found in audit.violations(journal.read()).items()
        },
    }


def column(report):
    """The cells of one run for the table in docs/internals/chaos.md, by their labels."""
    faults, outcomes = Counter(report["faults"]), Counter(report["outcomes"])
    counts = {
        "Tasks": [report["tasks"]],
        "Of those, in a transaction": [report["in_transactions"]],
        "Faults, of which workers killed": [
            faults.total(),
            faults["kill_worker"] + faults["kill_worker_and_time_it"],
        ],
        "Checks that failed": [len(report["violations"])],
        "Succeeded": [outcomes["succeeded"]],
        "Failed, cancelled or `undone`, as planned": [
            sum(outcomes[code] for code in ("DECLINED", "SOLD_OUT", "cancelled", "undone"))
        ],
        "`outcome_unknown`": [outcomes["outcome_unknown"]],
        "Replies that came again on the topic": [report["replies_repeated"]],
        **durable_audit.rows(report["durable"]),
        **sharing_audit.rows(report["sharing"]),
        "Restarts after a timed kill": [report["restarts_timed"]],
    }
    return {
        **{label: "; ".join(f"{number:,}" for number in numbers) for label, numbers in counts.items()},
        "The slowest of them": f"{report['slowest_restart']} s",
        **memory_audit.rows(report["memory"]),
        "Duration; the tasks are paced, so this is no measure of speed": f"{report['seconds']} s",
    }


def table(reports):
    columns = [column(report) for report in reports]
    lines = [f"| | {' | '.join(report['heading'] for report in reports)} |"]
    lines.append(f"{'|---' * (len(reports) + 1)}|")
    lines += [f"| {label} | {' | '.join(each[label] for each in columns)} |" for label in columns[0]]
    return "\n".join(lines)

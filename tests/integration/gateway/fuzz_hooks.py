"""For schemathesis: keeps generated requests on the test's own receiver, and short."""

import os
import re

import schemathesis


@schemathesis.hook
def before_call(context, case, kwargs):
    _aim(case.body)
    if case.query and isinstance(wait := case.query.get("wait"), int | float) and 0.05 < wait <= 3600:
        case.query["wait"] = 0.05
    if (
        case.path.startswith(("/v1/tasks/", "/v1/dead/{", "/v1/traces/"))
        and len(str(case.path_parameters["id"])) % 2
    ):
        case.path_parameters["id"] = "known"
    if case.path == "/v1/tasks" and isinstance(case.body, dict):
        # Most tasks get a real capability, so that success is checked too, and none outlives the test.
        if isinstance(name := case.body.get("capability"), str) and 0 < len(name) < 10:
            case.body["capability"] = "text.summarize"
        if isinstance(delay := case.body.get("delay"), int | float) and 1 < delay <= 30 * 86400:
            case.body["delay"] = 0.1


def _aim(value):
    for child in value if isinstance(value, list) else ():
        _aim(child)
    for key, child in value.items() if isinstance(value, dict) else ():
        valid = isinstance(child, str) and re.fullmatch(r"https?://\S{1,1992}", child)
        if isinstance(child, str) and (key == "endpoint" or (key == "callback_url" and valid)):
            value[key] = os.environ["RECEIVER_URL"]
        _aim(child)

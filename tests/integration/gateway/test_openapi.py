"""The OpenAPI document against the running gateway."""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from reach_mq import Agent, Worker
from tests.support.gateway import Receiver, gateway

CHECKS = [
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_headers_conformance",
    "response_schema_conformance",
    "negative_data_rejection",
    "ignored_auth",
    "unsupported_method",
]


async def test_schemathesis_finds_no_5xx_and_no_mismatch(where, tmp_path):
    agent = Agent("texts")
    agent.capability("text.summarize")(lambda **params: 1 / 0 if "fail" in params else params)
    # A list of names alone: any other host is refused without a look-up.
    settings = {"api_token": "s3cret", "outbound_allow": "localhost"}
    async with Worker(agent, **where), Receiver() as receiver, gateway(where, **settings) as served:
        known = {
            "capability": "text.summarize",
            "params": {"fail": 1},
            "task_id": "known",
            "trace_id": "known",
        }
        # A task, a trace and a dead letter to ask for.
        await served.http.post("/v1/tasks?wait=30", json=known)
        command = [
            *(Path(sys.executable).with_name("schemathesis"), "run", f"{served.url}/openapi.json"),
            *("--header", "Authorization: Bearer s3cret", "--checks", ",".join(CHECKS)),
            *("--phases", "examples,coverage,fuzzing", "--generation-deterministic"),
            *("--max-examples", os.environ.get("REACH_TEST_EXAMPLES", "10")),
            *("--suppress-health-check", "all", "--request-timeout", "60"),
        ]
        env = os.environ | {
            "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py")),
            "RECEIVER_URL": f"http://localhost:{receiver.port}/",
        }
        done = await asyncio.to_thread(
            subprocess.run, command, cwd=tmp_path, env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout[-20_000:] + done.stderr
        assert (await served.http.get("/v1/tasks?status=succeeded&capability=text.summarize")).json()
        assert receiver.requests

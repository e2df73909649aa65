"""Runs the commands in the gateway's README, as they are written but for their ports."""

import json
import math
import os
import re
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import httpx
import testbed
from redis_semaphore_native import Client

GATEWAY = testbed.ROOT / "examples/gateway"
LIMITS = json.loads((GATEWAY / "limits.json").read_text())


def test_the_gateway_under_load_with_a_back_off_and_an_outage(start, server, tmp_path):
    with ExitStack() as stack:
        ports = [stack.enter_context(testbed.reserved_port()) for _ in range(3)]
        upstream, python, node = (f"http://{testbed.HOST}:{port}" for port in ports)
        http = stack.enter_context(httpx.Client(trust_env=False, timeout=testbed.TIMEOUT_S))
        script = re.search(r"```sh\n(.*?)```", (GATEWAY / "README.md").read_text(), re.DOTALL)[1]
        *services, load = re.sub(r"800(\d)", lambda n: str(ports[int(n[1])]), script).splitlines()
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        variables = {"UPSTREAM_URL": upstream, "PATH": path}
        log = stack.enter_context((tmp_path / "log").open("w"))
        for command in services:
            start(["sh", "-c", command], variables, cwd=GATEWAY, stdout=log, stderr=log)

        def are_up():
            with suppress(httpx.ConnectError):
                return [http.get(url) for url in (upstream, python, node)]

        testbed.wait_until("the services", are_up)
        workers = lambda: (tmp_path / "log").read_text().count("startup complete")  # noqa: E731
        testbed.wait_until("the upstream and both workers", lambda: workers() == 3)

        output, errors = start(["sh", "-c", load], variables, cwd=GATEWAY).communicate(timeout=120)
        counts = http.get(f"{upstream}/counts").json()
        check_load(output, errors, counts)
        limits = Client(server.url)
        assert limits.semaphore("{llm}:tokens").status().used == counts["tokens"]

        def answer(gateway):
            response = http.post(f"{gateway}/complete?tenant=echo&wait=0")
            return response.status_code, int(response.headers["Retry-After"]) > 500

        for told, other in ((python, node), (node, python)):
            limits.semaphore("{llm}:requests:echo").reset()
            http.post(f"{upstream}/back-off?seconds=600")
            assert answer(told) == answer(other) == (429, True)
            limits.semaphore("{llm}:calls").resume()
        arrivals = http.get(f"{upstream}/counts").json()["arrivals"]
        assert len(arrivals["echo"]) == len(counts["arrivals"]["echo"]) + 2

        server.kill()
        assert answer(python) == answer(node) == (503, False)


def check_load(output, errors, counts):
    answers = re.findall(r"(\w+): \d+ answered with (\d+)", output)
    greedy = [(tenant, status) for tenant in LIMITS["tenants"] for status in ("200", "429")]
    assert answers == greedy[:-1], output + errors
    assert max(counts["most_at_once"].values()) == LIMITS["calls_at_once_for_a_tenant"]
    # The first grant came a little before the first arrival, so one more window may have begun.
    for tenant, times in counts["arrivals"].items():
        windows = math.ceil(times[-1] - times[0]) + 1
        assert len(times) <= windows * LIMITS["tenants"][tenant]["requests_a_second"], tenant

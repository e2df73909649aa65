"""A gateway that shares a hosted model's limits among tenants.

Any number of these workers and of service.mjs keep to the limits together.
"""

import json
import math
import os
from pathlib import Path

import httpx
from fastapi import FastAPI, HTTPException, Query
from redis_semaphore_native import AcquireTimeoutError, BusyError, Client

LIMITS = json.loads(Path(__file__).with_name("limits.json").read_text())
LONGEST_WAIT: float = LIMITS["longest_wait_seconds"]


def refusal(status: int, reason: str, retry_after: float | None) -> HTTPException:
    return HTTPException(status, reason, {"Retry-After": str(math.ceil(retry_after or 1))})


def create_app(client: Client, upstream: httpx.AsyncClient) -> FastAPI:
    app = FastAPI()
    calls = client.semaphore("{llm}:calls", limit=LIMITS["calls_at_once"])
    tokens = client.rate_limiter("{llm}:tokens", limit=LIMITS["tokens_a_minute"], window=60)
    quotas = {
        tenant: client.rate_limiter(f"{{llm}}:requests:{tenant}", plan["requests_a_second"], 1)
        for tenant, plan in LIMITS["tenants"].items()
    }

    @app.post("/complete")
    async def complete(
        tenant: str,
        estimate: int = Query(400, ge=0, le=LIMITS["tokens_a_minute"]),
        wait: float = Query(LONGEST_WAIT, ge=0, le=LONGEST_WAIT),
    ) -> dict[str, int]:
        if tenant not in quotas:
            raise HTTPException(403, "unknown tenant")
        turn = calls.hold(
            group=tenant,
            group_limit=LIMITS["calls_at_once_for_a_tenant"],
            group_weight=LIMITS["tenants"][tenant]["weight"],
            max_waiters=LIMITS["most_waiters_for_a_tenant"],
            also={quotas[tenant]: 1, tokens: estimate},
            timeout=wait,
        )
        try:
            async with turn as lease:
                answer = await upstream.post("/complete", params={"tenant": tenant})
                if answer.status_code == 429:
                    # Before the release, so that no waiter gets the permit in between.
                    pause = await calls.apause(float(answer.headers["Retry-After"]))
                    await lease[tokens].asettle(0)
                    raise refusal(429, "paused", pause)
                spent: int = answer.raise_for_status().json()["tokens"]
                await lease[tokens].asettle(spent)
        except BusyError as busy:
            raise refusal(429, busy.reason, busy.retry_after) from None
        except AcquireTimeoutError:
            # An outage or a grace period, which is no fault of the tenant's.
            raise refusal(503, "unavailable", None) from None
        return {"tokens": spent}

    return app


def from_environment() -> FastAPI:
    client = Client(os.environ.get("REDIS_URL", "redis://127.0.0.1:6379"))
    upstream = os.environ.get("UPSTREAM_URL", "http://127.0.0.1:8000")
    return create_app(client, httpx.AsyncClient(base_url=upstream, trust_env=False, timeout=60))

"""Stands in for a hosted model. It enforces nothing, and counts what reaches it."""

import asyncio
import random
import time
from collections import Counter
from typing import Any

from fastapi import FastAPI, HTTPException


def create_app() -> FastAPI:
    app = FastAPI()
    running: Counter[str] = Counter()
    most_at_once: Counter[str] = Counter()
    arrivals: dict[str, list[float]] = {}
    spent: list[int] = []
    back_offs: list[int] = []

    @app.post("/complete")
    async def complete(tenant: str) -> dict[str, int]:
        arrivals.setdefault(tenant, []).append(time.monotonic())
        if back_offs:
            raise HTTPException(429, headers={"Retry-After": str(back_offs.pop())})
        running[tenant] += 1
        most_at_once[tenant] = max(most_at_once[tenant], running[tenant])
        await asyncio.sleep(random.uniform(0.05, 0.15))
        running[tenant] -= 1
        # Some calls cost more than the 400 that the gateway expects.
        spent.append(random.randint(1, 600))
        return {"tokens": spent[-1]}

    @app.post("/back-off")
    async def back_off(seconds: int) -> None:
        """The next call is answered with 429."""
        back_offs.append(seconds)

    @app.get("/counts")
    async def counts() -> dict[str, Any]:
        return {"arrivals": arrivals, "most_at_once": most_at_once, "tokens": sum(spent)}

    return app

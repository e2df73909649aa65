"""Stands in for a hosted model. It refuses nothing, and notes the most that it ever saw."""

import asyncio
import os
import random
import time
from collections import Counter, deque

# How many seconds a minute lasts here.
MINUTE = float(os.environ.get("MINUTE", 4))
LIMITS = {
    "calls at once": 20,
    "calls at once for one tenant": 5,
    "requests a minute": 600,
    "tokens a minute": 90_000,
}


class Api:
    def __init__(self) -> None:
        self.peaks: Counter[str] = Counter()
        self.arrivals: list[str] = []
        self._running: Counter[str] = Counter()
        self._last_minute: deque[tuple[float, int]] = deque()
        self._random = random.Random(1)

    async def complete(self, tenant: str, most_tokens: int) -> int:
        """Returns the tokens that the call spent."""
        now, spent = time.monotonic(), self._random.randint(1, most_tokens * 3 // 4)
        self.arrivals.append(tenant)
        self._running[tenant] += 1
        self._last_minute.append((now, spent))
        while self._last_minute[0][0] <= now - MINUTE:
            self._last_minute.popleft()
        tokens = sum(tokens for _, tokens in self._last_minute)
        seen = (self._running.total(), self._running[tenant], len(self._last_minute), tokens)
        self.peaks |= Counter(dict(zip(LIMITS, seen, strict=True)))
        seconds = self._random.uniform(0.2, 0.6) * (15 if tenant.startswith("slow") else 1)
        await asyncio.sleep(seconds * MINUTE / 60)
        self._running[tenant] -= 1
        return spent

"""Calls an API that limits calls at once, calls for each tenant, requests and tokens.

Any number of processes can run this, and together they keep to all four limits.
"""

import os

from mock_api import MINUTE, Api
from redis_semaphore_native import RateLimiter, Semaphore, SemaphoreConfig

URL = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379")
MOST_TOKENS = 400
# A window counts from the grant, and the API's from the call's arrival, which is a little later.
WINDOW = MINUTE + 1.5

calls = Semaphore(URL, SemaphoreConfig("{llm}:calls", limit=20))
requests = RateLimiter(URL, "{llm}:requests", limit=600, window=WINDOW)
tokens = RateLimiter(URL, "{llm}:tokens", limit=90_000, window=WINDOW)
# Spreads the requests over their window, so that one burst can't drain it.
pace = RateLimiter(URL, "{llm}:pace", limit=12, window=WINDOW / 60)


async def ask(api: Api, tenant: str) -> None:
    costs = {requests: 1, pace: 1, tokens: MOST_TOKENS}
    async with calls.hold(group=tenant, group_limit=5, also=costs) as lease:
        spent = await api.complete(tenant, MOST_TOKENS)
    await lease[tokens].arefund(MOST_TOKENS - spent)

"""Four tenants send far more than their quotas, through both services. A fifth won't wait at all.

Usage: python load.py [GATEWAY_URL ...]
"""

import asyncio
import itertools
import sys
import time
from collections import Counter

import httpx

GATEWAYS = itertools.cycle(sys.argv[1:] or ["http://127.0.0.1:8001", "http://127.0.0.1:8002"])
GREEDY = ("acme", "bolt", "cora", "dune")
SECONDS = 5


async def main() -> None:
    answers: Counter[tuple[str, int]] = Counter()
    ends = time.monotonic() + SECONDS
    unlimited = httpx.Limits(max_connections=None, max_keepalive_connections=0)

    async def keep_calling(tenant: str, wait: float, rest: float) -> None:
        while time.monotonic() < ends:
            url = f"{next(GATEWAYS)}/complete?tenant={tenant}&wait={wait}"
            answers[tenant, (await http.post(url)).status_code] += 1
            await asyncio.sleep(rest)

    async with httpx.AsyncClient(trust_env=False, limits=unlimited, timeout=60) as http:
        greedy = (keep_calling(tenant, wait=1, rest=0.1) for tenant in GREEDY for _ in range(25))
        await asyncio.gather(*greedy, keep_calling("echo", wait=0, rest=0.25))
    for (tenant, status), count in sorted(answers.items()):
        print(f"{tenant}: {count} answered with {status}")


if __name__ == "__main__":
    asyncio.run(main())

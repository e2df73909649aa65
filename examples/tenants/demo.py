"""One tenant queues 2,000 calls, and four slow ones 25 each. A quiet one calls now and then."""

import asyncio
import time

from mock_api import LIMITS, MINUTE, Api
from service import ask, calls

BACKLOGS = {"noisy": 2000, **{f"slow {number}": 25 for number in range(4)}}


async def main() -> None:
    api = Api()
    queued = (ask(api, tenant) for tenant, count in BACKLOGS.items() for _ in range(count))
    backlog = asyncio.gather(*queued)
    while not backlog.done():
        await asyncio.sleep(MINUTE / 4)
        ahead = (await calls.agroup_status("noisy")).waiter_count
        started, before = time.monotonic(), len(api.arrivals)
        await ask(api, "quiet")
        first = api.arrivals[before : api.arrivals.index("quiet", before)].count("noisy")
        print(
            f"quiet: done in {time.monotonic() - started:.2f} s, though {ahead} noisy calls "
            f"were waiting; {first} of them got there first",
            flush=True,
        )
    await backlog
    print(f"the API got {api.arrivals.count('noisy')} noisy calls")
    for what, limit in LIMITS.items():
        print(f"{what}: at most {api.peaks[what]} of {limit}")


if __name__ == "__main__":
    asyncio.run(main())

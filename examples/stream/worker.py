"""Consumes a stream of orders. However many workers run, at most two call downstream at once.

Usage: worker.py [SECONDS_PER_CALL]
"""

import asyncio
import os
import sys

import redis.asyncio
from redis_semaphore_native import Semaphore, SemaphoreConfig
from redis_stream_queue import ConsumerConfig, StreamClient, StreamConsumer, StreamMessage

URL = os.environ.get("REDIS_URL", "redis://127.0.0.1:6379")
STREAM, GROUP = "example:orders", "billing"

# A dead worker's permit comes free after lock_timeout. A worker that has lost its permit raises as
# it leaves the block, which fails the message, so that it is delivered again.
downstream = Semaphore(
    redis.asyncio.Redis.from_url(URL),
    SemaphoreConfig("example:downstream", limit=2, lock_timeout=4),
)


def report(pid: int, event: str) -> None:
    # The workers share their output, and print() may write a line and its end separately.
    os.write(sys.stdout.fileno(), f"worker {pid} {event}\n".encode())


async def call_downstream(order: int) -> None:
    report(os.getpid(), f"starts order {order}")
    await asyncio.sleep(float(sys.argv[1]) if sys.argv[1:] else 0.5)
    report(os.getpid(), f"finishes order {order}")


async def handle(messages: list[StreamMessage]) -> list[str]:
    for message in messages:
        async with downstream:
            await call_downstream(message.data["order"])
    return [message.id for message in messages]


async def main() -> None:
    # A dead worker's message is claimed after min_idle_claim_ms. That has to cover the wait for a
    # permit as well as the call, or a live worker's message is handled twice.
    config = ConsumerConfig(
        GROUP, batch_size=1, block_ms=200, min_idle_claim_ms=8000, max_deliveries=10
    )
    await StreamConsumer(StreamClient.from_url(URL), STREAM, config, handle).run()


if __name__ == "__main__":
    asyncio.run(main())

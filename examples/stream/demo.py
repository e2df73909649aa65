"""Runs four workers, and kills one in mid-call. Its permit and its order go to the others."""

import asyncio
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from redis_stream_queue import ConsumerGroup, StreamClient, StreamProducer
from worker import GROUP, STREAM, URL, downstream, report

ORDERS = 24


def start_worker(workers: ExitStack, seconds_per_call: float) -> subprocess.Popen[bytes]:
    command = [sys.executable, str(Path(__file__).with_name("worker.py")), str(seconds_per_call)]
    worker = workers.enter_context(subprocess.Popen(command))
    workers.callback(worker.kill)
    return worker


async def main() -> None:
    client = StreamClient.from_url(URL)
    producer = StreamProducer(client, STREAM, GROUP)
    await producer.ensure_group()
    for order in range(ORDERS):
        await producer.push({"order": order})

    with ExitStack() as workers:
        stuck = start_worker(workers, seconds_per_call=3600)
        while not any(
            f":{stuck.pid}:" in holder.identifier for holder in (await downstream.astatus()).holders
        ):
            await asyncio.sleep(0.05)
        for _ in range(3):
            start_worker(workers, seconds_per_call=0.5)
        while not (await downstream.astatus()).waiters:
            await asyncio.sleep(0.05)

        stuck.kill()
        report(stuck.pid, "is killed")
        group = ConsumerGroup(client, STREAM, GROUP)
        while (stats := await group.stats()).lag or stats.group_pel_size:
            await asyncio.sleep(0.2)
    print(f"all {ORDERS} orders are done")
    await client.close()


asyncio.run(asyncio.wait_for(main(), timeout=120))

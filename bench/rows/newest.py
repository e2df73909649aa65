"""Some of the rows again, on Redis 8."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import testbed

from ..figures import Figure, Section
from . import clients, pairs, scale

SERVER = testbed.ROOT / ".tools/matrix/redis-8/bin/redis-server"
ROWS = (
    clients.block,
    clients.crowd,
    clients.heartbeats,
    pairs.pair,
    pairs.instructions,
    scale.syscalls,
)
SECTIONS = {Section.CLIENTS: Section.NEWEST_CLIENTS, Section.SERVER: Section.NEWEST_SERVER}


def redis8(rounds: int) -> list[Figure]:
    """The rows block, crowd, heartbeats, pair, instructions and syscalls on Redis 8."""
    # The harness reads `REDIS_SERVER` once, so another server takes another process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, rounds).result()


def _measure(rounds: int) -> list[Figure]:
    os.environ["REDIS_SERVER"] = str(SERVER)
    figures = [figure for row in ROWS for figure in row(rounds)]
    return [replace(one, section=SECTIONS[one.section], chart=None) for one in figures]

"""Some of the rows again, on Redis 8."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace

import testbed

from ..figures import Figure, Section
from . import pairs, scale

Row = Callable[[int], list[Figure]]

SERVER = testbed.ROOT / ".tools/matrix/redis-8/bin/redis-server"
ROWS = (pairs.pair, pairs.instructions, scale.syscalls)


def redis8(rounds: int) -> list[Figure]:
    """The rows pair, instructions and syscalls on Redis 8."""
    figures = on_redis_8(ROWS, rounds)
    return [replace(one, section=Section.NEWEST_SERVER, chart=None) for one in figures]


def on_redis_8(rows: Sequence[Row], rounds: int) -> list[Figure]:
    # The harness reads `REDIS_SERVER` once, so another server takes another process.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, rows, rounds).result()


def _measure(rows: Sequence[Row], rounds: int) -> list[Figure]:
    os.environ["REDIS_SERVER"] = str(SERVER)
    return [figure for row in rows for figure in row(rounds)]

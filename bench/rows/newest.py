"""Some of the rows again, on Redis 8."""

import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import testbed

from ..figures import Figure, Section
from . import pairs, scale

SERVER = testbed.ROOT / ".tools/matrix/redis-8/bin/redis-server"


def redis8(rounds: int) -> list[Figure]:
    """The rows pair, instructions and syscalls on Redis 8."""
    # A process's harness keeps the server that it began with.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(_measure, rounds).result()


def _measure(rounds: int) -> list[Figure]:
    os.environ["REDIS_SERVER"] = str(SERVER)
    figures = [*pairs.pair(rounds), *pairs.instructions(rounds), *scale.syscalls(rounds)]
    return [Figure(Section.NEWEST, one.title, one.goals, samples=one.samples) for one in figures]

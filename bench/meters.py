"""Measures of a server's work: CPU time, and two counts that other load doesn't disturb."""

import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from pathlib import Path
from typing import ClassVar, Protocol

import redis
import testbed

from . import wire

PROFILES = testbed.ROOT / "target/bench"


class Meter(Protocol):
    unit: ClassVar[str]

    def server(self, *config: str) -> AbstractContextManager[testbed.Server]:
        """A server that this meter can read."""

    def repeats(self, timed_repeats: int) -> int:
        """How often to repeat something, given how often a steady timing needs it."""

    def rounds(self, asked: int) -> int: ...

    def cost(self, server: testbed.Server, label: str, work: Callable[[], object]) -> float: ...


class CpuTime:
    """User and system time of the server's process."""

    unit: ClassVar[str] = "CPU µs"

    def server(self, *config: str) -> AbstractContextManager[testbed.Server]:
        return wire.server(*config)

    def repeats(self, timed_repeats: int) -> int:
        return timed_repeats

    def rounds(self, asked: int) -> int:
        # Many short turns see more alike conditions than a few long ones.
        return 3 * asked

    def cost(self, server: testbed.Server, label: str, work: Callable[[], object]) -> float:
        with wire.client(server) as observer:
            before = _cpu_us(observer)
            work()
            return _cpu_us(observer) - before


class Instructions:
    """Counted by callgrind, in user space. Each profile stays in `PROFILES` under its label."""

    unit: ClassVar[str] = "instructions"

    @contextmanager
    def server(
        self, *config: str, module: bool = True, slow_disk: bool = False
    ) -> Iterator[testbed.Server]:
        PROFILES.mkdir(parents=True, exist_ok=True)
        callgrind = [
            "valgrind",
            "--tool=callgrind",
            f"--callgrind-out-file={PROFILES}/callgrind.%p",
            # Set-up runs many times faster while nothing is instrumented.
            "--instr-atstart=no",
            # Leaves out the server's cron, which runs by the clock and so would count far too much.
            "--toggle-collect=serverCron",
            "--collect-atstart=yes",
        ]
        start = testbed.server_on_slow_disk if slow_disk else partial(wire.server, module=module)
        with start(*config, wrapper=callgrind) as server:
            try:
                yield server
            finally:
                self._output(server).unlink(missing_ok=True)

    def repeats(self, timed_repeats: int) -> int:
        return timed_repeats // 10

    def rounds(self, asked: int) -> int:
        return 1

    def cost(self, server: testbed.Server, label: str, work: Callable[[], object]) -> float:
        self._tell(server, "instrumentation on")
        work()
        self._tell(server, "dump", "instrumentation off")
        [dump] = PROFILES.glob(f"{self._output(server).name}.*")
        profile = dump.replace(PROFILES / (re.sub(r"\W+", "-", label) + ".callgrind"))
        [total] = re.findall(r"^totals: (\d+)", profile.read_text(), re.MULTILINE)
        return int(total)

    def _output(self, server: testbed.Server) -> Path:
        return PROFILES / f"callgrind.{server.pid}"

    def _tell(self, server: testbed.Server, *orders: str) -> None:
        vgdb = ["vgdb", f"--pid={server.pid}"]
        for order in orders:
            vgdb += ["-c", order]
        subprocess.run(vgdb, check=True, capture_output=True, timeout=testbed.TIMEOUT_S)


class SystemCalls:
    """Those of the main thread, each of which is a line of strace's log."""

    unit: ClassVar[str] = "system calls"

    def __init__(self) -> None:
        self._logs: dict[testbed.Server, Path] = {}

    @contextmanager
    def server(self, *config: str) -> Iterator[testbed.Server]:
        with (
            tempfile.NamedTemporaryFile() as log,
            wire.server(*config, wrapper=["strace", "-D", "-o", log.name]) as server,
        ):
            self._logs[server] = Path(log.name)
            yield server

    def repeats(self, timed_repeats: int) -> int:
        return timed_repeats // 5

    def rounds(self, asked: int) -> int:
        return 1

    def cost(self, server: testbed.Server, label: str, work: Callable[[], object]) -> float:
        before = self._logs[server].read_bytes().count(b"\n")
        work()
        return self._logs[server].read_bytes().count(b"\n") - before


METERS: list[Meter] = [CpuTime(), Instructions()]


def _cpu_us(observer: redis.Redis) -> float:
    cpu = observer.info("cpu")
    return float(cpu["used_cpu_sys"] + cpu["used_cpu_user"]) * 1e6


def core_percent(server: testbed.Server, window: Callable[[], object]) -> float:
    """How much of one core the server takes while `window` runs."""
    started = time.monotonic()
    cpu_s = CpuTime().cost(server, "", window) / 1e6
    return 100 * cpu_s / (time.monotonic() - started)

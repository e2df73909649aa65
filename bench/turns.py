"""The longest turn of a server's event loop, for which every other client has to wait."""

import functools
import mmap
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import testbed

from . import wire
from .meters import PROFILES

_WIDTH = 8


@dataclass
class Watch:
    server: testbed.Server
    _longest_ns: mmap.mmap
    _stopped_at_ms: float | None = None

    def restart(self) -> None:
        self._finish_turn()
        self._longest_ns[:] = bytes(_WIDTH)

    def stop(self) -> None:
        """Leaves out what follows, such as clearing up."""
        self._stopped_at_ms = self.longest_ms()

    def longest_ms(self) -> float:
        """CPU time of the main thread: memory that is freed in the background holds up nobody."""
        if self._stopped_at_ms:
            return self._stopped_at_ms
        self._finish_turn()
        if longest_ns := int.from_bytes(self._longest_ns[:], sys.byteorder):
            return longest_ns / 1e6
        raise RuntimeError("no turn was seen: this server doesn't call epoll_wait")

    def _finish_turn(self) -> None:
        wire.run(self.server, wire.command("ECHO", "", reply=rb"\$0\r\n\r\n"), [0])


@contextmanager
def watched(*config: str) -> Iterator[Watch]:
    with tempfile.NamedTemporaryFile() as file:
        file.truncate(_WIDTH)
        preload = ["env", f"LD_PRELOAD={_library()}", f"LONGEST_TURN_FILE={file.name}"]
        with (
            mmap.mmap(file.fileno(), _WIDTH) as longest_ns,
            wire.server(*config, wrapper=preload) as server,
        ):
            yield Watch(server, longest_ns)


@functools.cache
def _library() -> Path:
    PROFILES.mkdir(parents=True, exist_ok=True)
    source, library = Path(__file__).with_suffix(".c"), PROFILES / "turns.so"
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-o", library, source], check=True)
    return library

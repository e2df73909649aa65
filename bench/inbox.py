"""Many waits on one connection."""

import re
from collections.abc import Sequence

import testbed

from . import commands, wire

NAME = "bench"
# Filling must stop to listen now and then, or the inbox closes.
_BETWEEN_LISTENS = 10_000
_NOTHING = wire.command("SEM.LISTEN", NAME, reply=rb"\*0\r\n")
_EVENT = rb"\*8\r\n\$5\r\nevent\r\n\$\d\r\n%b\r\n(?:[^\r]*\r\n){10}"
# A release without a token tells the holder's inbox too.
HAND_OFF = wire.command(
    "SEM.LISTEN",
    NAME,
    reply=rb"\*2\r\n" + _EVENT % b"ended" + commands.INTEGER + _EVENT % b"granted" + commands.GRANT,
)


def wait(name: str, *options: str, block_ms: int = 0) -> wire.Exchange:
    """Queues for a semaphore with a limit of 1."""
    queued = commands.module(name, "BLOCK", str(block_ms), "INBOX", NAME, *options, limit=1)
    return wire.Exchange(queued.acquire.request, rb"\+WAITING\r\n")


class Inbox(wire.Wire):
    def __init__(self, server: testbed.Server) -> None:
        super().__init__(server)
        self.keep_open()

    def keep_open(self) -> None:
        self.run(_NOTHING, [0])

    def fill(self, exchange: wire.Exchange, numbers: Sequence[int]) -> None:
        for start in range(0, len(numbers), _BETWEEN_LISTENS):
            self.run(exchange, numbers[start : start + _BETWEEN_LISTENS])
            self.keep_open()

    def drain(self, event: bytes, count: int, *options: str) -> None:
        """Reads this many events, which must all be of this kind."""
        listen = wire.command("SEM.LISTEN", NAME, "BLOCK", 0, *options, reply=b"")
        while count:
            reply = self.ask(listen.request)
            header = re.match(rb"\*(\d+)\r\n", reply)
            if not header or int(header[1]) != reply.count(b"\r\n%b\r\n" % event):
                raise RuntimeError(f"expected {count} more of {event!r}, got {reply[:300]!r}")
            count -= int(header[1])

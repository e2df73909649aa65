"""Ready-made commands on a bare socket: fast enough for millions, with every reply checked."""

import re
import socket
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass

import redis
import testbed

# Stands for a number in a name or an owner. Its fixed width keeps a packed command valid.
NUMBER = "########"
_BATCH = 200
OBSERVER = "observer"


@dataclass(frozen=True)
class Exchange:
    """Packed commands, and a regular expression for the RESP2 replies that mean success."""

    request: bytes
    reply: bytes

    def __add__(self, other: "Exchange") -> "Exchange":
        return Exchange(self.request + other.request, self.reply + other.reply)

    def numbered(self, number: int) -> bytes:
        return self.request.replace(NUMBER.encode(), b"%08d" % number)


def command(*words: str | int, reply: bytes) -> Exchange:
    return Exchange(b"".join(redis.Connection().pack_command(*words)), reply)


def server(
    *config: str, module: bool = True, wrapper: Sequence[str] = ()
) -> AbstractContextManager[testbed.Server]:
    """A server on which a lease of an hour, which outlasts any row, is still an ordinary one."""
    grace = ["semaphore.failover-grace 7200000"] if module else []
    return testbed.server(*grace, *config, module=module, wrapper=wrapper)


def client(server: testbed.Server) -> redis.Redis:
    """An ordinary client, for all that is not measured."""
    return redis.Redis(
        testbed.HOST,
        server.port,
        protocol=2,
        client_name=OBSERVER,
        socket_timeout=testbed.TIMEOUT_S,
    )


class Wire:
    def __init__(self, server: testbed.Server) -> None:
        self._socket = socket.create_connection((testbed.HOST, server.port), testbed.TIMEOUT_S)
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def close(self) -> None:
        self._socket.close()

    def send(self, request: bytes) -> None:
        self._socket.sendall(request)

    def park(self, request: bytes) -> None:
        """Sends a blocking command. The server has read it, with the PING, when the PONG comes."""
        self.send(b"PING\r\n" + request)
        self.expect(rb"\+PONG\r\n")

    def expect(self, reply: bytes) -> None:
        received = b""
        try:
            while not re.fullmatch(reply, received):
                received += self._receive()
        except TimeoutError:
            raise RuntimeError(f"expected {reply!r}, got {received!r}") from None

    def ask(self, request: bytes) -> bytes:
        """The replies to any number of commands."""
        self.send(request + b"PING\r\n")
        received = b""
        while not received.endswith(b"+PONG\r\n"):
            received += self._receive()
        return received.removesuffix(b"+PONG\r\n")

    def run(self, exchange: Exchange, numbers: Sequence[int]) -> None:
        """Pipelines the exchange once for each number."""
        for start in range(0, len(numbers), _BATCH):
            batch = numbers[start : start + _BATCH]
            received = self.ask(b"".join(map(exchange.numbered, batch)))
            rest, successes = re.subn(exchange.reply, b"", received)
            if (rest, successes) != (b"", len(batch)):
                raise RuntimeError(f"{exchange.request!r} was answered with {rest[:300]!r}")

    def _receive(self) -> bytes:
        if received := self._socket.recv(65536):
            return received
        raise ConnectionError("the server closed the connection")


def run(server: testbed.Server, exchange: Exchange, numbers: Sequence[int]) -> None:
    """`Wire.run` on a connection of its own."""
    with closing(Wire(server)) as wire:
        wire.run(exchange, numbers)


def all_at_once(wires: list[Wire], exchange: Exchange) -> None:
    """Sends it on every connection, each with its own number, and only then reads the replies."""
    for number, connection in enumerate(wires):
        connection.send(exchange.numbered(number))
    for connection in wires:
        connection.expect(exchange.reply)


def wait_blocked(server: testbed.Server, count: int) -> None:
    with client(server) as observer:
        testbed.wait_until(
            f"{count} clients are blocked",
            lambda: observer.info("clients")["blocked_clients"] == count,
        )

"""One name, with its checked settings and the way to its server."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeVar

from ._native import Client, Failure, PendingCall
from .connection import Connection
from .errors import LockLostError, translate
from .metrics import Meter
from .waiting import FOREVER, SHORT_TIMEOUT, Steps

T = TypeVar("T")
Kind = Literal["semaphore", "mutex", "rate"]


class LimiterSpec(NamedTuple):
    """One name's settings, in the form that the native client takes."""

    key: bytes
    kind: Kind
    limit: int | None
    ttl: float
    refresh_interval: float | None = None
    refresh_retry_interval: float | None = None


@dataclass(frozen=True)
class Target:
    """A snapshot: a later change to a config doesn't reach a lease that is under way."""

    connection: Connection
    name: str
    spec: LimiterSpec
    meter: Meter
    timeout: float | None = None
    permits: int = 1
    priority: int = 0
    slot: bool = False
    strict_mode: bool | None = None

    def finish(self, operation: str, call: PendingCall[T], owner: str | None = None) -> Steps[T]:
        yield call, FOREVER
        return self.result(operation, call, owner)

    def result(self, operation: str, call: PendingCall[T], owner: str | None = None) -> T:
        try:
            return call.result()
        except Failure as failure:
            if owner and failure.args[0] == "lost":
                raise LockLostError.of(owner, self.name, failure.args[2]) from None
            error = translate(failure, operation, self.name)
        raise error from getattr(error, "original", None)

    def ask(self, operation: str, start: Callable[[Client, bytes], PendingCall[T]]) -> Steps[T]:
        return self.finish(operation, start(self.connection.native(), self.spec.key))

    def count_used(self) -> Steps[int | None]:
        """The permits in use, unless the server is slow or the user may not ask."""
        call = self.connection.native().used(self.spec.key)
        try:
            if (yield call, SHORT_TIMEOUT):
                self.meter.used(used := call.result())
                return used
        except Failure:
            pass
        return None

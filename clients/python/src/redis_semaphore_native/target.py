"""One name, with its checked settings and the way to its server."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Protocol, TypeVar

from . import rust
from ._native import Failure, PendingCall
from .connection import Connection
from .errors import translate
from .metrics import Meter
from .waiting import FOREVER, SHORT_TIMEOUT, Steps

T = TypeVar("T")
Kind = Literal["semaphore", "mutex", "rate"]


@dataclass(frozen=True)
class Target:
    connection: Connection
    name: str
    """For messages."""
    key: bytes
    """The name on the server."""
    meter: Meter
    kind: Kind = "semaphore"
    limit: int | None = None
    ttl: float | None = None
    """A lease's TTL, or a rate's window."""
    refresh_every: float | None = None
    retry_refresh_within: float | None = None
    raises_after_loss: bool = True
    """Whether the end of a block raises if its lease was lost."""

    # What a wait asks for unless it says otherwise.
    timeout: float | None = None
    permits: int = 1
    priority: int = 0
    slot: bool = False

    @cached_property
    def part(self) -> dict[str, Any]:
        """For the Rust client's options."""
        fields = {
            "name": rust.name(self.key),
            "kind": self.kind,
            "limit": self.limit,
            "ttl": rust.ms(self.ttl),
            "refresh_every": rust.ms(self.refresh_every),
            "retry_refresh_within": rust.ms(self.retry_refresh_within),
        }
        return {field: value for field, value in fields.items() if value is not None}

    def finish(self, operation: str, call: PendingCall[T], owner: str | None = None) -> Steps[T]:
        yield call, FOREVER
        return self.result(operation, call, owner)

    def result(self, operation: str, call: PendingCall[T], owner: str | None = None) -> T:
        try:
            return call.result()
        except Failure as failure:
            error = translate(failure, operation, self.name, owner)
        raise error from getattr(error, "original", None)

    def perform(self, operation: str, **arguments: Any) -> Steps[Any]:
        """One of the Rust client's calls that need no lease, by its name."""
        return rust.load((yield from self.finish(operation, self._start(operation, arguments))))

    def count_used(self) -> Steps[int | None]:
        """The permits in use, unless the server is slow or the user may not ask."""
        call = self._start("status", {})
        try:
            if (yield call, SHORT_TIMEOUT):
                self.meter.used(used := int(rust.load(call.result())["used"]))
                return used
        except Failure:
            pass
        return None

    def _start(self, operation: str, arguments: dict[str, Any]) -> PendingCall[str]:
        order = {"operation": operation, "name": rust.name(self.key), **arguments}
        return self.connection.native().perform(rust.dump(order))


class Named(Protocol):
    """A semaphore, a mutex or a rate limiter."""

    def _target(self) -> Target: ...

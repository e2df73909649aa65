"""The Rust client. Options, results and failures cross as JSON."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar, final

_T_co = TypeVar("_T_co", covariant=True)
_Provider = Callable[[], tuple[str | None, str | bytes | None]]
_Grant = tuple[int, list[int], int | None, int, float | None]

def monotonic() -> float:
    """The seconds of a steady clock, which no test can freeze."""

def begin_exit() -> None:
    """The leases that are still held will be released once no Python code can run any more."""

class Failure(Exception):
    """Its one argument describes it."""

@final
class PendingCall(Generic[_T_co]):
    """It starts at its first `poll` or `wait`, which say whether it is done or has news."""

    @property
    def is_done(self) -> bool: ...
    def poll(self, waker: LoopWaker, key: int) -> bool: ...
    def wait(self, seconds: float) -> bool: ...
    def result(self) -> _T_co: ...

@final
class LoopWaker:
    """A pipe that becomes readable when a call that was polled with it should be polled again."""

    @property
    def is_ours(self) -> bool: ...
    def fileno(self) -> int: ...
    def dispatch(self, wake: Callable[[int], object]) -> None: ...

@final
class Latch:
    def open(self) -> None: ...
    def opened(self) -> PendingCall[object]: ...

@final
class Reports:
    """The newest one gets the client's warnings."""

    @property
    def is_ours(self) -> bool: ...
    def arrival(self) -> PendingCall[object]: ...
    def take(self) -> tuple[list[str], list[int]]:
        """The warnings, and the keys of the permits that are worth watching again."""

class Guard:
    def protect(self, acquire: PendingCall[object]) -> None: ...
    def give_back(self) -> None:
        """Cancels the acquire. If it has won a permit, it releases that and refunds its rates."""
    def __call__(self, *arguments: Any, **keywords: Any) -> Any: ...

@final
class Permit:
    @property
    def is_open(self) -> bool:
        """Until its release begins, and only in the process that took it."""
    @property
    def loss(self) -> str | None: ...
    @property
    def time_left(self) -> float: ...
    def grants(self) -> tuple[str, list[_Grant]]:
        """The owner, and each name's token, slots, limit, permits in use and expiry."""
    def watch(self, reports: Reports, key: int) -> bool:
        """Whether it is lost. If not, `reports` gets `key` when that may have changed."""
    def refresh(self) -> PendingCall[object]: ...
    def renew(self) -> PendingCall[object]: ...
    def resize(self, index: int, permits: int) -> PendingCall[int]: ...
    def refund(self, index: int, permits: int) -> PendingCall[int]: ...
    def settle(self, index: int, actual: int) -> PendingCall[int]: ...
    def release(self, after_ms: float) -> PendingCall[object] | None:
        """Only the first caller gets a call, with the outcome of the release."""

@final
class Client:
    def __new__(
        cls,
        url: str,
        first_contact_ms: float,
        socket_timeout_ms: float | None,
        credentials: _Provider | None,
        sentinel_credentials: _Provider | None,
        address_map: Callable[[tuple[str, int]], tuple[str, int]] | None,
    ) -> Client: ...
    @property
    def is_ours(self) -> bool: ...
    def acquire(
        self, options: str, timeout_ms: float | None, tells_of_queue: bool
    ) -> PendingCall[Permit]:
        """With `tells_of_queue`, the call has news once it has to wait."""
    def perform(self, order: str) -> PendingCall[str]: ...

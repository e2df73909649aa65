"""The errors that this package raises, apart from `ValueError` and `TypeError` for bad settings."""

import sys

from . import rust
from ._native import Failure
from .status import Reason


class RedisSemaphoreError(Exception):
    """The root of the hierarchy."""


class AcquireError(RedisSemaphoreError):
    """The request can't be granted as it stands, or an operator ended the wait."""


class AcquireTimeoutError(AcquireError):
    """Nothing was granted in time. It is a `BusyError`, a `GraceError` or an `UnavailableError`."""


class BusyError(AcquireTimeoutError):
    """The server works, and has no room for the call."""

    name: str
    """The name that said so. Of several, it is the one likely to hold the call up longest."""
    reason: Reason
    retry_after: float | None
    """In how many seconds the call could fit, if a window or a pause holds it up."""
    used: int | None
    limit: int | None
    """The name's, or the group's if its limit was in the way."""
    waiters: int


class GraceError(AcquireTimeoutError):
    """The server grants nothing for now, because it may not know of every lease."""

    left: float
    """How many seconds the grace period still lasts."""
    reason: str | None = None
    """What began it, in the server's words."""


class AlreadyAcquiredError(AcquireError):
    """A holder acquired again under `ReacquirePolicy.FORBID`, or would have waited for itself."""


class ReleaseError(RedisSemaphoreError):
    """A release was not possible."""


class NotAcquiredError(ReleaseError):
    """The caller has no lease to release."""


class LockLostError(RedisSemaphoreError):
    """The lease of the owner `identifier` is lost."""

    def __init__(self, identifier: str, message: str = "the lease is lost") -> None:
        super().__init__(identifier, message)
        self.identifier = identifier

    @classmethod
    def of(cls, identifier: str, name: str, reason: str) -> "LockLostError":
        return cls(identifier, f"the lease on {name!r} is lost: {reason}")

    def __str__(self) -> str:
        return str(self.args[1])


class MixedModeError(RedisSemaphoreError):
    """A lease from `acquire` met `aacquire` or `arelease`, or the other way round."""


class BackendError(RedisSemaphoreError):
    """A call to the server failed. `code` is the first word of its error reply, if it sent one."""

    is_transient = False

    def __init__(
        self,
        message: str,
        *,
        operation: str | None = None,
        name: str | None = None,
        original: BaseException | None = None,
        code: str | None = None,
    ) -> None:
        super().__init__(message)
        self.operation = operation
        self.name = name
        self.original = original
        """The same error as redis-py's, in a program that uses redis-py."""
        self.code = code


class TransientBackendError(BackendError):
    """The same call may work later."""

    is_transient = True


class RedisConnectionError(TransientBackendError):
    """No primary answered."""


class UnavailableError(AcquireTimeoutError, RedisConnectionError):
    """An acquire met an outage: no primary answered, or it couldn't serve."""


class StillHeldError(RedisSemaphoreError, TimeoutError):
    """An eviction ran out of time. The holder has been asked to leave."""


class PermanentBackendError(BackendError):
    """The same call will fail again until someone changes the set-up."""


class CommandDeniedError(PermanentBackendError):
    """The server refuses the credentials or the command, or hasn't loaded the module."""


_DENIALS = {
    "NOAUTH": "AuthenticationError",
    "WRONGPASS": "AuthenticationError",
    "NOPERM": "NoPermissionError",
}
_ADVICE = {
    "SEMNOLIMIT": ": call set_limit first",
    "CROSSSLOT": (
        "; the names of one wait need the same {tag}, "
        "which in a SemaphoreConfig cluster_hash_tags=True adds"
    ),
}


_REFUSALS = ("CANCELLED", "NOT_EXCLUSIVE", "SEMLIMIT", "SEMHELD", "UNBLOCKED")


def translate(failure: Failure, operation: str, name: str, owner: str | None) -> Exception:
    """Chooses the class for one of the Rust client's failures."""
    details = rust.load(failure.args[0])
    kind, code, text, is_transient = (
        details.pop(field) for field in ("kind", "code", "message", "transient")
    )
    is_acquire = operation == "acquire"
    if code == "STILL_HELD":
        return StillHeldError(f"{operation} on {name!r} timed out: {text}")
    if kind == "busy" or (kind == "grace" and operation != "renew"):
        refusal = (BusyError if kind == "busy" else GraceError)(text)
        vars(refusal).update(details)
        return refusal
    if kind == "lost" and owner:
        return LockLostError.of(owner, name, text.removeprefix("the lease was lost: "))
    message = f"{operation} on {name!r} failed: {text}{_ADVICE.get(code, '')}"
    if code == "INVALID":
        return ValueError(message)
    if is_acquire and code in _REFUSALS and not is_transient:
        return AcquireError(f"can't acquire {name!r}: {text}")

    error: type[BackendError] = PermanentBackendError
    is_unreachable = code in ("UNREACHABLE", "TLS")
    if is_acquire and is_transient:
        error, message = UnavailableError, text
    elif is_unreachable:
        error = RedisConnectionError
    elif is_transient or kind == "lost":
        error = TransientBackendError
    elif code in (*_DENIALS, "NO_MODULE", "OLD_MODULE"):
        error = CommandDeniedError
    original = None
    if theirs := sys.modules.get("redis.exceptions"):
        original = getattr(
            theirs, _DENIALS.get(code, "ConnectionError" if is_unreachable else "ResponseError")
        )(text)
    code = code if kind in ("server", "grace") else None
    return error(message, operation=operation, name=name, original=original, code=code)

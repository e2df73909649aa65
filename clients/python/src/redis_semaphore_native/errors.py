"""The errors that this package raises, apart from `ValueError` and `TypeError` for bad settings."""

import sys

from ._native import Failure


class RedisSemaphoreError(Exception):
    """The root of the hierarchy."""


class AcquireError(RedisSemaphoreError):
    """The request can't be granted as it stands, or an operator ended the wait."""


class AcquireTimeoutError(AcquireError):
    """The wait's timeout ran out."""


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


class PermanentBackendError(BackendError):
    """The same call will fail again until someone changes the set-up."""


class CommandDeniedError(PermanentBackendError):
    """The server refuses the credentials or the command, or hasn't loaded the module."""


_BY_KIND: dict[str, type[BackendError]] = {
    "unreachable": RedisConnectionError,
    "transient": TransientBackendError,
    "lost": TransientBackendError,
    "denied": CommandDeniedError,
}
_DENIALS = {
    "NOAUTH": "AuthenticationError",
    "WRONGPASS": "AuthenticationError",
    "NOPERM": "NoPermissionError",
}
_ADVICE = {
    "SEMNOLIMIT": ": call set_limit first",
    "CROSSSLOT": ": set cluster_hash_tags=True, or give all the names of a wait one {tag}",
}


def translate(failure: Failure, operation: str, name: str) -> Exception:
    kind, code, text = failure.args
    message = f"{operation} on {name!r} failed: {text}{_ADVICE.get(code, '')}"
    if kind == "invalid":
        return ValueError(message)
    is_refusal = kind == "refused" or (
        kind == "permanent" and code in ("SEMLIMIT", "SEMHELD", "UNBLOCKED")
    )
    if is_refusal and operation == "acquire":
        return AcquireError(f"can't acquire {name!r}: {text}")
    original = None
    if theirs := sys.modules.get("redis.exceptions"):
        usual = "ConnectionError" if kind == "unreachable" else "ResponseError"
        original = getattr(theirs, _DENIALS.get(code, usual))(text)
    error = CommandDeniedError if code in _DENIALS else _BY_KIND.get(kind, PermanentBackendError)
    return error(message, operation=operation, name=name, original=original, code=code or None)

"""The errors that this package raises, apart from `ValueError` and `TypeError` for bad settings."""


class RedisSemaphoreError(Exception):
    """The root of the hierarchy."""


class AcquireError(RedisSemaphoreError):
    """The request can't be granted as it stands, or an operator ended the wait."""


class AcquireTimeoutError(AcquireError):
    """`acquire_timeout` ran out."""


class AlreadyAcquiredError(AcquireError):
    """A holder acquired again under `ReacquirePolicy.FORBID`."""


class ReleaseError(RedisSemaphoreError):
    """A release was not possible."""


class NotAcquiredError(ReleaseError):
    """The caller has no lease to release."""


class LockLostError(RedisSemaphoreError):
    """In strict mode: the lease of the owner `identifier` is lost."""

    def __init__(self, identifier: str, message: str = "the lease is lost") -> None:
        super().__init__(identifier, message)
        self.identifier = identifier

    def __str__(self) -> str:
        return str(self.args[1])


class MixedModeError(RedisSemaphoreError):
    """A lease from `acquire` met `aacquire` or `arelease`, or the other way round."""


class BackendError(RedisSemaphoreError):
    """A call to the server failed. `original` is redis-py's exception, if there was one."""

    is_transient = False

    def __init__(
        self,
        message: str,
        *,
        operation: str | None = None,
        name: str | None = None,
        original: BaseException | None = None,
    ) -> None:
        super().__init__(message)
        self.operation = operation
        self.name = name
        self.original = original


class TransientBackendError(BackendError):
    """The same call may work later."""

    is_transient = True


class RedisConnectionError(TransientBackendError):
    """No primary answered."""


class PermanentBackendError(BackendError):
    """The same call will fail again until someone changes the set-up."""


class CommandDeniedError(PermanentBackendError):
    """The server refuses the credentials or the command, or hasn't loaded the module."""

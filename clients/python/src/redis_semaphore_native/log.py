"""Where the package's warnings go."""

import logging
from typing import Protocol


class Logger(Protocol):
    def warning(self, message: str, /) -> object: ...
    def error(self, message: str, /) -> object: ...


# The name is py-redis-semaphore's, so that its users' logging settings go on working.
_standard = logging.getLogger("redis_semaphore")
_logger: Logger = _standard


def set_logger(custom_logger: Logger) -> None:
    """Sends messages to any object with `warning` and `error` methods, each as one string."""
    global _logger
    _logger = custom_logger


def warning(message: str) -> None:
    _emit("warning", message)


def error(message: str) -> None:
    _emit("error", message)


def _emit(level: str, message: str) -> None:
    try:
        getattr(_logger, level)(message)
    except Exception:
        # A broken logger must not keep a loss from being announced.
        _standard.exception("the logger given to set_logger failed on: %s", message)

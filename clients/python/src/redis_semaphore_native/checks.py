"""The checks of what callers pass, which name the argument that is wrong."""

from datetime import timedelta

Duration = float | timedelta

MAX_PERMITS = 2**48
MAX_SLOTS = 64
MAX_LISTED = 10_000
MAX_SECONDS = 10 * 365 * 24 * 3600
SHORTEST_LEASE = 0.1


def check_text(option: str, value: object) -> None:
    if not isinstance(value, str) or not value:
        raise ValueError(f"{option} must be a non-empty string, not {value!r}")


def check_integer(option: str, value: object, least: int, most: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most:
        raise ValueError(f"{option} must be an integer from {least} to {most}, not {value!r}")


def check_permits(permits: object, slot: bool) -> None:
    check_integer("permits", permits, 1, MAX_SLOTS if slot else MAX_PERMITS)


def check_priority(priority: object) -> None:
    check_integer("priority", priority, -(2**31), 2**31 - 1)


def seconds(option: str, value: Duration, least: float = 0.001) -> float:
    number = value.total_seconds() if isinstance(value, timedelta) else value
    is_number = isinstance(number, int | float) and not isinstance(number, bool)
    if not is_number or not least <= number <= MAX_SECONDS:
        raise ValueError(
            f"{option} must be in seconds or a timedelta, from {least} s to 10 years, not {value!r}"
        )
    return number


def seconds_or_none(option: str, value: Duration | None, least: float = 0.001) -> float | None:
    return None if value is None else seconds(option, value, least)


def wait_of(timeout: Duration | None) -> float:
    """How long to wait for an event. What is left of a deadline may be below 0."""
    if isinstance(timeout, timedelta):
        timeout = timeout.total_seconds()
    return float("inf") if timeout is None else max(0.0, timeout)

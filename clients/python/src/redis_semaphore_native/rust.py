"""Values on their way to the Rust client and back, which is JSON."""

import json
from typing import Any

_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def dump(fields: dict[str, Any]) -> str:
    return _encode(fields)


def load(text: str) -> Any:
    """Durations and times come out in seconds."""
    return json.loads(text, object_hook=_seconds)


def ms(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1000


def name(key: bytes) -> str | list[int]:
    """JSON has no bytes, so a name that isn't text goes as numbers."""
    try:
        return key.decode()
    except UnicodeDecodeError:
        return list(key)


def _seconds(fields: dict[str, Any]) -> Any:
    if "secs" in fields or "secs_since_epoch" in fields:
        whole, nanoseconds = fields.values()
        return (whole * 10**9 + nanoseconds) / 10**9
    return fields

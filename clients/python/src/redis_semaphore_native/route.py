"""All that it takes to reach a deployment."""

from collections.abc import Callable
from dataclasses import dataclass

Provider = Callable[[], tuple[str | None, str | bytes | None]]


@dataclass(frozen=True, repr=False)
class Route:
    """A URL and its hooks. It has no `repr`, because it may hold passwords."""

    url: str
    credentials: Provider | None = None
    sentinel_credentials: Provider | None = None
    address_map: Callable[[tuple[str, int]], tuple[str, int]] | None = None
    first_contact: float = 5.0
    """How long to try a deployment that has never answered."""
    socket_timeout: float | None = None
    encoding: tuple[str, str] = ("utf-8", "strict")
    """How a name becomes bytes."""

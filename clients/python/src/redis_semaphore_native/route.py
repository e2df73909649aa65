"""All that it takes to reach a deployment."""

from collections.abc import Callable
from dataclasses import dataclass

Provider = Callable[[], tuple[str | None, bytes | None]]


@dataclass(frozen=True, repr=False)
class Route:
    """It may hold passwords, so it never shows itself."""

    url: str
    credentials: Provider | None = None
    sentinel_credentials: Provider | None = None
    address_map: Callable[[tuple[str, int]], tuple[str, int]] | None = None
    patience: float = 5.0
    """How long to try a deployment that has never answered."""
    encoding: tuple[str, str] = ("utf-8", "strict")
    """How a name becomes bytes."""

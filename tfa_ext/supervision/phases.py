"""Names what the run is doing, and tells the watchdog that it is still moving."""

import contextlib
from collections.abc import Iterator


@contextlib.contextmanager
def phase(name: str) -> Iterator[None]:
    """Runs the block as the named phase."""
    yield


def poll(environment: int | None = None) -> None:
    """Reports progress, names the environment about to be waited for, and honours a stop."""

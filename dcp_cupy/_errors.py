"""The exceptions and the logger of this package. Wrong input raises ValueError or TypeError instead."""

import contextlib
import logging
from collections.abc import Iterator

log = logging.getLogger("dcp_cupy")
MOST_BYTES = 2**62


class GroupError(RuntimeError):
    """A rank failed, left or did not answer in time, or the group is closed."""


class ArenaError(MemoryError):
    """A locked arena was asked for more than it holds."""


@contextlib.contextmanager
def memory_for(what: str, nbytes: int, **sizes: int) -> Iterator[None]:
    """Says what an allocation that fails was for. `sizes` are the caller's arguments that ask for so much."""
    needs = f"{what} needs {nbytes} bytes"
    if sizes:
        needs += " for " + ", ".join(f"{name}={size}" for name, size in sizes.items())
    if nbytes > MOST_BYTES:
        raise ValueError(f"more memory than any machine has: {needs}")
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"out of memory: {needs}") from error

"""The exceptions and the logger of this package. Wrong input raises ValueError or TypeError instead."""

import contextlib
import logging
from collections.abc import Iterator

log = logging.getLogger("dcp_cupy")


class GroupError(RuntimeError):
    """A rank failed, left or did not answer in time, or the group is closed."""


class ArenaError(MemoryError):
    """A locked arena was asked for more than it holds."""


@contextlib.contextmanager
def memory_for(what: str, nbytes: int) -> Iterator[None]:
    """Says what an allocation that fails was for."""
    try:
        yield
    except MemoryError as error:
        raise MemoryError(f"out of memory: {what} needs {nbytes} bytes") from error

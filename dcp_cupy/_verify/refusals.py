"""How input that cannot be used is refused: with the name of its file, and before memory runs out."""

import contextlib
import os
import resource
from collections.abc import Iterator


class NamedError(ValueError):
    """Its message already says which file is at fault."""


@contextlib.contextmanager
def naming(title: str) -> Iterator[None]:
    """Puts `title` before any refusal that names no file yet."""
    try:
        yield
    except NamedError:
        raise
    except (MemoryError, ValueError) as error:
        raise NamedError(f"{title}: {str(error) or 'out of memory'}") from error


def require_memory(what: str, nbytes: int) -> None:
    """The system may grant more memory than it has, and then kill the process that fills it."""
    most = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    cap, _ = resource.getrlimit(resource.RLIMIT_AS)
    most = most if cap == resource.RLIM_INFINITY else min(most, cap)
    if nbytes > most:
        raise ValueError(f"{what} would take {nbytes:,} bytes, but there are only {most:,} of memory")

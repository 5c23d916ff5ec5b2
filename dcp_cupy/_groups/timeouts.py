"""The `timeout` of a group, in the range that locks, sockets and kernels can take."""

from typing import Any

from dcp_cupy._arrays import real

_LONGEST_TIMEOUT = 1e9  # over 30 years; a wait for a lock overflows at about 290


def check_timeout(value: Any) -> float:
    """The caller's timeout in seconds. One that is longer than any job is shortened."""
    if isinstance(value, int) and value > _LONGEST_TIMEOUT:  # it may not even fit a float
        value = _LONGEST_TIMEOUT
    return min(real("timeout", value, positive=True), _LONGEST_TIMEOUT)

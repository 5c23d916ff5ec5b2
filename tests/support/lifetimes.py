"""Checks of how a group's life ends, for any transport."""

import gc
import warnings

from dcp_cupy._error_state import ErrorState
from dcp_cupy._groups.context import Context
from dcp_cupy._groups.transport import Transport


def check_closed_forks_are_freed(group):
    def count():
        group._context.transport.share("all have closed", None)
        gc.collect()
        alive = sum(issubclass(type(each), ErrorState | Context | Transport) for each in gc.get_objects())
        group._context.transport.share("all have counted", None)
        return alive

    group.fork().close()  # a group holds its latest fork until the next
    before = count()
    for _ in range(200 if group.device == "cpu" else 3):
        group.fork().close()
    assert count() <= before


def warnings_of_closing(group):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        group.close()
        group.close()
    return [str(each.message) for each in caught]

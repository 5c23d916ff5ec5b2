"""The exceptions of this package. Wrong input raises ValueError or TypeError instead."""


class GroupError(RuntimeError):
    """A rank failed, left or did not answer in time, or the group is closed."""


class ArenaError(MemoryError):
    """A locked arena was asked for more than it holds."""

"""Collectives in which each rank takes what it needs from every rank's input."""

import abc

import numpy as np

from dcp_cupy._arrays import FLOAT32, Array
from dcp_cupy._groups.transport import Transport


class PullingTransport(Transport):
    reduces_in_place = False

    @abc.abstractmethod
    def _pull(self, what: str, x: Array, out: Array, scatters: bool, sums: bool) -> None:
        """Sums or concatenates every rank's `x`, or with `scatters` this rank's block of each."""

    def all_gather(self, x: Array, out: Array) -> None:
        self._pull(self._label("all_gather", x), x, out, scatters=False, sums=False)

    def all_to_all(self, x: Array, out: Array) -> None:
        self._pull(self._label("all_to_all", x), x, out, scatters=True, sums=False)

    def reduce_scatter(self, x: Array, out: Array) -> None:
        self._pull(self._label("reduce_scatter", x), x, out, scatters=True, sums=True)

    def all_reduce(self, x: Array, out: Array) -> None:
        self._pull(self._label("all_reduce", x), x, out, scatters=False, sums=True)


class SharingTransport(PullingTransport):
    """On the CPU, where the inputs themselves can go through `share`."""

    device = "cpu"

    def _share_array(self, what: str, x: Array) -> list[Array]:
        """Every rank's vector."""
        return self.share(what, x)

    @np.errstate(all="ignore")
    def _pull(self, what: str, x: Array, out: Array, scatters: bool, sums: bool) -> None:
        parts = self._share_array(what, x.reshape(-1))
        if scatters:
            parts = [part.reshape(self.size, -1)[self.rank] for part in parts]
        if sums:
            out.reshape(-1)[...] = sum(part.astype(FLOAT32) if x.itemsize == 2 else part for part in parts)
        else:
            np.concatenate(parts, out=out.reshape(-1))
        self.share(what, None)  # nobody changes `x` while another reads it

"""The links between a group's GPUs, and what follows from them. Every rank comes to the same answers."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple, Self

from dcp_cupy._groups.machine import Link, Machine, Place
from dcp_cupy._groups.placement import share_a_card, share_places
from dcp_cupy._groups.transport import Transport

Pairs = dict[Link, list[tuple[int, int]]]  # the ranks that each kind of link joins, from the best kind on


class Wiring(NamedTuple):
    places: Sequence[Place]  # by rank
    pairs: Pairs
    p2p_switch: str | None  # the setting by which a user has turned P2P off, on any rank

    @classmethod
    def of_ranks(cls, world: Transport, machine: Machine, gpu: int) -> Self:
        """Collective."""
        places = share_places(world, machine, gpu)
        links = [machine.link(places[world.rank], other) for other in places]
        own = list(map(int, links)), _p2p_switch(machine, max(links))
        rows, switches = zip(*world.share("comparing links", own), strict=True)
        return cls(places, _pairs(rows), next(filter(None, switches), None))

    @classmethod
    def of_visible_gpus(cls, machine: Machine) -> Self:
        """As if each had a rank."""
        gpus = machine.gpus()
        links = [[machine.link(a, b) for b in gpus] for a in gpus]
        return cls(gpus, _pairs(links), _p2p_switch(machine, max(map(max, links))))

    def describe(self) -> list[str]:
        """A line for each kind of link. The commonest is not spelled out."""
        if not (pairs := self.pairs):
            return []
        commonest = max(pairs, key=lambda link: len(pairs[link]))
        others = [link for link in pairs if link != commonest]
        lines = [f"{' '.join(f'{a}-{b}' for a, b in pairs[link])}: {link.in_words}" for link in others]
        return [*lines, f"all {'other ' * bool(lines)}pairs: {commonest.in_words}"]

    def why_not_direct(self) -> str | None:
        """Why "auto" keeps off peer memory without trying it, if it does.

        Over PCIe, ranks that all write to each other at once are no match for NCCL's rings unless they are
        only two, and across host bridges P2P is slow where it works at all.
        """
        if self.p2p_switch:
            return f"{self.p2p_switch} is set"
        if not (pairs := self.pairs):
            return None
        worst, gpus = max(pairs), len({place.uuid for place in self.places})
        if worst == Link.PCIE and gpus > 2:
            return f"{gpus} GPUs are joined by PCIe, where peer memory suits only 2"
        if worst > Link.PCIE:
            return "ranks {} and {} are joined by {}".format(*pairs[worst][0], worst.in_words)
        return None

    def why_nccl_may_fail(self) -> str:
        """The likely causes of a failed start."""
        pairs = self.pairs
        neighbours = [pair for link in pairs if Link.NVLINK <= link <= Link.UNKNOWN for pair in pairs[link]]
        causes = {
            "a task that sees only its own GPU may not reach its neighbours' memory, so let every task see "
            "all GPUs of its node": any(self.places[i].visible == 1 for pair in neighbours for i in pair),
            "P2P may be broken, as under ACS or an IOMMU, so try NCCL_P2P_DISABLE=1": (
                neighbours and not self.p2p_switch
            ),
            "NCCL does not support MIG": any(place.is_mig for place in self.places),
            "ranks on one GPU need a different NCCL_HOSTID each, from before anything in the process "
            "starts NCCL": share_a_card(self.places),
            "NCCL may have taken the wrong network, so set NCCL_SOCKET_IFNAME": Link.NETWORK in pairs,
        }
        likely = "; ".join(cause for cause, applies in causes.items() if applies)
        return f"Likely causes: {likely}. " * bool(likely) + "NCCL_DEBUG=WARN shows more."


def _pairs(links: Sequence[Sequence[int]]) -> Pairs:
    """`links[a][b]` is what rank a sees of rank b. The worse of a pair's two views counts."""
    found: Pairs = {link: [] for link in Link}
    for a, b in itertools.combinations(range(len(links)), 2):
        found[Link(max(links[a][b], links[b][a]))].append((a, b))
    return {link: pairs for link, pairs in found.items() if pairs}


def _p2p_switch(machine: Machine, worst: Link) -> str | None:
    """A level that stops short of the host bridge is taken to rule out all of PCIe."""
    levels = ["LOC", "0"] + ["NVL", "PIX", "PXB", "1", "2"] * (worst > Link.NVLINK)
    for name, values in ("NCCL_P2P_DISABLE", ["1"]), ("NCCL_P2P_LEVEL", levels):
        if (value := machine.nccl_setting(name) or "").upper() in values:
            return f"{name}={value}"
    return None

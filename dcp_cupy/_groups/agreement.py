"""Finds out, on the host, whether the ranks of a group mean the same."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from dcp_cupy._groups.transport import Transport

Facts = Mapping[str, Any]  # plain values and NumPy vectors, by the names that users know them under
_DIGEST_BYTES, _REMARKS = 16, b"!"  # that byte follows the digest of a rank with a remark
_SHOWN = 6  # items of a vector


def agree(
    transport: Transport, what: str, facts: Facts, refusal: Exception | None = None, remark: str = ""
) -> str:
    """Raises GroupError on every rank unless all have the same facts. It does not wait for the GPU.

    If a rank brings a `refusal` of its own arguments, every rank raises one too, and the group stays usable.
    If any bring a `remark`, every rank returns the first.
    """
    if transport.size == 1:
        if refusal:
            raise refusal
        return remark
    digests = transport.share(what, None if refusal else _digest(facts) + _REMARKS * bool(remark))
    if digests.count(digests[0]) == len(digests) and not (refusal or remark):
        return ""
    if None in digests:
        reasons = transport.share(what, refusal and str(refusal))
        rank = digests.index(None)
        raise refusal or ValueError(f"rank {rank} refused {what}: {reasons[rank]}")
    if max(map(len, digests)) > _DIGEST_BYTES:
        remark = next(filter(None, transport.share(what, remark)))
        digests = [digest[:_DIGEST_BYTES] for digest in digests]
    if len(set(digests)) > 1:
        everyone = transport.share(what, {name: _plain(value) for name, value in facts.items()})
        rank = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
        differences = _differences(everyone[0], everyone[rank], rank)
        transport.errors.fail(f"ranks disagree in {what}: {differences}")
    return remark


def _digest(facts: Facts) -> bytes:
    parts = [x.tobytes() if isinstance(x, np.ndarray) else repr(x).encode() for x in facts.values()]
    return hashlib.sha256(b"|".join(parts)).digest()[:_DIGEST_BYTES]


def _plain(value: Any) -> list[int] | str:
    """A fact as data: a vector's items, and the text of anything else."""
    return value.tolist() if isinstance(value, np.ndarray) else repr(value)


def _differences(first: Facts, other: Facts, rank: int) -> str:
    found = []
    for name in {**first, **other}:
        if (a := first.get(name, "None")) == (b := other.get(name, "None")):
            continue
        if isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            at = next(at for at in range(len(a)) if a[at] != b[at])
            name, a, b = f"{name}[{at}]", a[at], b[at]
        found.append(f"{name} is {_shown(a)} on rank 0 and {_shown(b)} on rank {rank}")
    return "; ".join(found)


def _shown(fact: Any) -> str:
    if not isinstance(fact, list):
        return str(fact)
    items = ", ".join(map(str, fact[:_SHOWN])) + ", ..." * (len(fact) > _SHOWN)
    return f"[{items}] ({len(fact)} long)"

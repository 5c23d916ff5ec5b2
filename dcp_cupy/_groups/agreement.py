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
    if transport.size > 1:
        digests = transport.share(what, None if refusal else _digest(facts) + _REMARKS * bool(remark))
        if None in digests:
            reasons = transport.share(what, refusal and str(refusal))
            rank = digests.index(None)
            raise refusal or ValueError(f"rank {rank} refused {what}: {reasons[rank]}")
        if max(map(len, digests)) > _DIGEST_BYTES:
            remark = next(filter(None, transport.share(what, remark)))
            digests = [digest[:_DIGEST_BYTES] for digest in digests]
        if len(set(digests)) > 1:
            everyone = transport.share(what, facts)
            rank = next(rank for rank, digest in enumerate(digests) if digest != digests[0])
            differences = _differences(everyone[0], everyone[rank], rank)
            transport.errors.fail(f"ranks disagree in {what}: {differences}")
    if refusal:
        raise refusal
    return remark


def _digest(facts: Facts) -> bytes:
    hasher = hashlib.blake2b(digest_size=_DIGEST_BYTES)
    for value in facts.values():
        hasher.update(value.tobytes() if isinstance(value, np.ndarray) else repr(value).encode())
        hasher.update(b"|")
    return hasher.digest()


def _differences(first: Facts, other: Facts, rank: int) -> str:
    found = []
    for name in {**first, **other}:
        a, b = first.get(name), other.get(name)
        if isinstance(a, np.ndarray) and isinstance(b, np.ndarray):
            if len(a) != len(b):
                found.append(f"{name} is {_shown(a)} on rank 0 and {_shown(b)} on rank {rank}")
                continue
            at = int((a != b).argmax()) if len(a) else 0
            name, a, b = f"{name}[{at}]", a[at : at + 1].sum().item(), b[at : at + 1].sum().item()
        if repr(a) != repr(b):
            found.append(f"{name} is {a!r} on rank 0 and {b!r} on rank {rank}")
    return "; ".join(found)


def _shown(vector: Any) -> str:
    items = ", ".join(map(str, vector[:_SHOWN].tolist())) + ", ..." * (len(vector) > _SHOWN)
    return f"[{items}] ({len(vector)} long)"

"""`Source`: a further cache for the softmax of one call."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from dcp_cupy._arrays import Array, type_name
from dcp_cupy._attention.paged_layer import Cache
from dcp_cupy._attention.spec import Spec
from dcp_cupy._exchange.arguments import device_integers
from dcp_cupy._formats import Scales
from dcp_cupy._groups.context import Context
from dcp_cupy._interop.foreign import takes_foreign
from dcp_cupy._ops.operands import Pages

if TYPE_CHECKING:
    from dcp_cupy._attention.layer import Attention


@dataclass(frozen=True, eq=False, repr=False)
class Source:
    """An entry of `extra` in `Attention.run` or `prefill`: a cache whose keys join the same softmax.

    Attributes:
        attn: the cache's own layer, on the same group, with a plan for the same query rows. Its heads,
            widths, type, scale, softcap and `q_format` are those of the main one.
        kv, cache, indices: as for that layer's `run`.
    """

    attn: "Attention"
    kv: Sequence[Array] | None
    cache: Cache
    _: KW_ONLY
    indices: Any = None

    def __post_init__(self) -> None:
        if not isinstance(getattr(self.attn, "spec", None), Spec):
            raise TypeError(f"attn must be an Attention, got {type_name(self.attn)}")
        self.attn._check_kind(self.cache)


class SourceOptions(NamedTuple):
    """All but its arrays that the launches of a source depend on."""

    attn: "Attention"
    scales: Scales
    variant: int


class Sources(NamedTuple):
    """A call's `extra` as the launch cache takes it. Each field has an entry for each source."""

    arrays: tuple[Any, ...] | None  # its cache's, its `kv` and its `indices`
    options: tuple[SourceOptions, ...]
    caches: tuple[tuple["Attention", Cache], ...]

    @staticmethod
    def of(ctx: Context, extra: Any) -> "Sources":
        if not isinstance(extra, tuple | list) or not all(isinstance(each, Source) for each in extra):
            raise TypeError(f"extra must be a list or a tuple of Source, got {type_name(extra)}")
        arrays, options = [], []
        for i, source in enumerate(extra):
            attn, cache, (kv, indices) = source.attn, source.cache, _adopted(source.kv, source.indices)
            if attn._ctx is not ctx:
                raise ValueError(f"extra[{i}] must be on the same group as this layer")
            indices = None if indices is None else device_integers(ctx, f"extra[{i}].indices", indices, 2)
            arrays.append((cache.arrays, kv, indices))
            options.append(SourceOptions(attn, (cache.k_scale, cache.v_scale), attn._pager.variant))
        return Sources(tuple(arrays), tuple(options), tuple((each.attn, each.cache) for each in extra))


NO_SOURCES = Sources(None, (), ())


@takes_foreign
def _adopted(kv: Any, indices: Any) -> tuple[Any, Any]:
    return kv, indices


class Keys(NamedTuple):
    """One of a call's caches after the checks, be it the main one or a `Source`."""

    pages: Pages
    kv: Sequence[Array]  # to store: two parts, or none
    indices: Array
    bias: Array = None  # [1 or T, heads, n]


def check_alike(name: str, main: Spec, other: Spec) -> None:
    if type(other) is not type(main):
        raise ValueError(f"{name} is {type(other).__name__}, but this layer is {type(main).__name__}")
    for field, value in vars(main).items():
        if (
            field not in ("window", "kv_format", "alibi_slopes")
            and (theirs := getattr(other, field)) != value
        ):
            raise ValueError(f"{name} has a {field} of {theirs}, but this layer has {value}")

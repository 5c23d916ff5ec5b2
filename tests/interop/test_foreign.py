"""Other libraries' arrays, and a host's raw pointers, streams and memory pool."""

import ctypes
import gc
import weakref

import jax
import numpy as np
import pytest

import dcp_cupy as dcp
from tests.support.harness import bits, host, module_of, put, run, slow_fill, wide
from tests.support.scenario import Counting, row_values
from tests.support.selection import HEADS, make_indexer


class Foreign:
    """It speaks DLPack and nothing else."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.array.__dlpack_device__()


class Old(Foreign):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__(stream=stream)


def address(array):
    return array.ctypes.data if isinstance(array, np.ndarray) else array.data.ptr


def in_jax(device, array):
    return jax.device_put(array, jax.devices(device)[0])


@pytest.mark.parametrize("wrap", [Foreign, Old])
def test_a_view_shares_memory_and_keeps_it_alive(device, wrap):
    xp = module_of(device)
    array = xp.arange(24, dtype="float16").reshape(2, 3, 4)[:, 1:, ::2].swapaxes(0, 1)
    view, expected = dcp.from_dlpack(wrap(array)), bits(array)
    assert (type(view), address(view), view.strides) == (xp.ndarray, address(array), array.strides)
    view[...] = view
    del array
    others = [xp.zeros(24, "float16") for _ in range(8)]
    assert bits(view) == expected and address(view) not in map(address, others)
    assert dcp.from_dlpack(wrap(xp.zeros((0, 3)))).shape == (0, 3)
    assert dcp.from_dlpack(wrap(xp.ones((), bool))).shape == ()


@pytest.mark.parametrize(("dtype", "seen_as"), [("bfloat16", "bfloat16"), ("float8_e4m3fn", "uint8")])
def test_types_that_numpy_does_not_import(device, dtype, seen_as):
    values = np.arange(6).astype(dtype).reshape(2, 3)
    view = dcp.from_dlpack(array := in_jax(device, values))
    assert (view.dtype, address(view), bits(view)) == (
        seen_as,
        array.unsafe_buffer_pointer(),
        values.tobytes(),
    )


def test_every_argument_of_a_layer(device, strategy):
    def body(group):
        layer = Counting(group, strategy, max_topk=2)
        attn, xp = layer.attn, group.xp
        cache = attn.wrap_cache(*map(Foreign, layer.cache.arrays))
        assert list(map(address, cache.arrays)) == list(map(address, layer.cache.arrays))
        attn.plan(Foreign(np.array([3])), Foreign(np.array([3])), Foreign(xp.asarray(layer.table[:1])))
        q, k, v = (Foreign(xp.asarray(x)) for x in layer.inputs([3], [3]))
        more = {"sinks": Foreign(put(group, [-99, -99])), "return_lse": True}
        for _ in range(2):  # the second is a repeat
            out = Foreign(xp.empty_like(q.array)), Foreign(xp.empty((3, 2), "float32"))
            indices = Foreign(put(group, [[0, -1], [0, 1], [1, 2]], "int32"))
            assert attn.run(q, (k, v), cache, indices=indices, out=out, **more) == out
            group.synchronize()
            assert row_values(out[0].array) == [0, 0.5, 1.5]
        attn.store([k, v], cache)
        assert row_values(attn.prefill(q, None, cache, **more)[0]) == pytest.approx([0, 0.5, 1], abs=2e-3)

    run(2, body, device)


def test_every_other_function_gives_what_it_gives_for_its_own_arrays(device):
    def results(group, wrap):
        rng = np.random.default_rng(0)
        x, lse = (wrap(put(group, rng.random(s))) for s in ((4, 2, 32), (4, 2)))
        lens, indexer = wrap(put(group, [2] * 4, "int32")), make_indexer(group, topk=2, dtype="float32")
        yield from (
            f(x) for f in (group.all_gather, group.all_reduce, group.reduce_scatter, group.all_to_all)
        )
        yield dcp.gather_heads((x, x), group)
        yield dcp.combine(x, lse, group, local_lens=lens)
        yield from dcp.merge_states([x, x], [lse, lse])
        yield from dcp.gather_kv((x, lse), [8], group)
        yield (top := dcp.global_topk(lse, lens, 3, group))
        yield from dcp.local_indices(wrap(top), group)
        indexer.plan([4], [4], [[0]])
        cache, shape = (
            indexer.wrap_cache(*map(wrap, indexer.new_cache(1).arrays)),
            (4, HEADS, 128),
        )
        q, weights, keys = (wrap(put(group, rng.random(s))) for s in (shape, shape[:2], shape[::2]))
        yield from (indexer.run(q, weights, keys, cache), indexer.prefill(q, weights, None, cache))
        yield group.xp.asarray(dcp.reference.attention(x, x, x)[0])

    def body(group):
        assert list(map(bits, results(group, Foreign))) == list(map(bits, results(group, lambda x: x)))
        x = Foreign(put(group, [1]))
        assert group.all_reduce(x, x) is x and host(x.array) == [2]

    run(2, body, device)


def test_what_we_write_must_be_mutable(device):
    def body(group):
        layer, x = Counting(group), put(group, [1])
        with pytest.raises(ValueError, match="out must be writable"):
            group.all_reduce(x, out=in_jax(device, np.ones(1, "f4")))
        with pytest.raises(ValueError, match="out must be writable"):
            group.all_reduce(x, out=dcp.from_dlpack(in_jax(device, np.ones(2, "f4")))[1:])
        with pytest.raises(ValueError, match="must be writable"):
            layer.attn.wrap_cache(*(in_jax(device, host(each)) for each in layer.cache.arrays))
        assert not dcp.from_dlpack(Foreign(np.broadcast_to(np.float32(1), (1,)))).flags.writeable
        with pytest.raises(TypeError, match="x cannot be shared through DLPack"):
            group.all_reduce(Foreign(np.ones(1, ">f4")))
        with pytest.raises(TypeError):
            jax.jit(group.all_reduce)(np.ones(1))

    run(1, body, device)


def test_from_pointer(device):
    xp = module_of(device)
    owner = type("Owner", (), {})()
    owner.array = array = xp.arange(12, dtype="float32")
    view = dcp.from_pointer(address(array) + 44, (2, 3), "float32", strides=(-24, -8), owner=owner)
    assert type(view) is xp.ndarray and host(view).tolist() == [[11, 9, 7], [5, 3, 1]]
    dcp.from_pointer(ctypes.c_void_p(address(array)), 2, np.float32).fill(7)
    assert host(array[:3]).tolist() == [7, 7, 2]
    assert dcp.from_pointer(0, (0, 4), "bfloat16").shape == (0, 4)
    alive = weakref.ref(owner)
    del owner
    assert alive()
    del view
    run(1, lambda group: gc.collect(), device)  # which ends by synchronising
    assert not alive()
    for arguments, strides, message in [
        ((0, 3, "f4"), None, "must not be null"),
        ((address(array) + 1, 3, "f4"), None, "multiples of 4"),
        ((address(array), 3, "f4"), [1], "count bytes"),
        ((address(array), 3, "f4"), [4, 4], "an entry for each of 1 axes"),
        ((address(array), -3, "f4"), None, "a size in shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            dcp.from_pointer(*arguments, strides=strides)


def test_the_default_stream_and_bad_handles(device):
    with dcp.use_stream(0):
        assert device == "cpu" or module_of(device).cuda.get_current_stream().ptr == 0
    with pytest.raises(TypeError, match="handle must be an integer"), dcp.use_stream("stream"):
        pass


def test_a_pool_must_be_one_and_is_not_ignored_on_the_cpu():
    with pytest.raises(TypeError, match="must have a malloc"):
        dcp.run_local(1, print, device="cpu", memory_pool=3)
    with pytest.raises(ValueError, match="is for groups on the GPU"):
        dcp.run_local(1, print, device="cpu", memory_pool=type("Pool", (), {"malloc": print}))


@pytest.mark.gpu
def test_the_arena_draws_on_the_hosts_pool_however_it_aligns():
    import cupy

    pool, allocator = cupy.cuda.MemoryPool(), cupy.cuda.get_allocator()
    odd = type("Pool", (), {"malloc": staticmethod(lambda nbytes: pool.malloc(nbytes + 16) + 16)})

    def body(group):
        for each in group, group.fork():
            before = pool.used_bytes()
            with each.arena.scratch((2**20, "uint8")) as (view,):
                assert pool.used_bytes() >= before + 2**20 and address(view) % 256 == 0

    for given in pool, odd:
        dcp.run_local(1, body, device="cuda", memory_pool=given)
        assert pool.used_bytes() == 0 and cupy.cuda.get_allocator() == allocator


@pytest.mark.gpu
def test_work_follows_the_producers_stream_and_the_hosts():
    import cupy

    theirs = cupy.cuda.Stream(non_blocking=True)

    class OnTheirStream(Foreign):
        def __dlpack__(self, **options):
            with theirs:
                return super().__dlpack__(**options)

    def body(group):
        x, out = put(group, [0, 0]), put(group, [0, 0])
        group.all_reduce(x, out), group.synchronize()
        with theirs:
            slow_fill(x, 1)
        assert host(group.all_reduce(OnTheirStream(x), out)).tolist() == [1, 1]
        for value, handle in enumerate([theirs.ptr, ctypes.c_void_p(theirs.ptr), theirs]):
            with theirs:
                slow_fill(x, value)
            with dcp.use_stream(handle):
                group.all_reduce(dcp.from_pointer(address(x), 2, "float32"), out)
                assert not theirs.done
                group.synchronize()
            assert host(out).tolist() == [value] * 2
        with pytest.raises(ValueError, match="memory of the GPU"):
            dcp.from_pointer(address(on_host := np.ones(1)), 1, "f8", device="cuda")
        assert type(dcp.from_pointer(address(on_host), 1, "f8")) is np.ndarray

    run(1, body, "cuda")


@pytest.mark.gpu
def test_an_array_that_its_library_drops_lasts_until_our_stream_has_read_it():
    def body(group):
        out = put(group, np.zeros(1000))
        group.all_reduce(put(group, np.zeros(1000)), out), slow_fill(out, 0), group.synchronize()
        x = in_jax("cuda", np.ones(1000, "f4"))
        slow_fill(out, 0)
        group.all_reduce(x, out)
        del x
        others = [in_jax("cuda", np.zeros(1000, "f4")).block_until_ready() for _ in range(20)]
        group.synchronize()
        assert others and (wide(out) == 1).all()

    run(1, body, "cuda")


@pytest.mark.gpu
def test_closing_and_dropped_views_wait_for_the_hosts_stream():
    import cupy

    theirs = cupy.cuda.Stream(non_blocking=True)

    def body(group):
        owner = type("Owner", (), {"array": put(group, [0])})()
        view, alive = dcp.from_pointer(address(owner.array), 1, "f4", owner=owner), weakref.ref(owner)
        with dcp.use_stream(theirs.ptr):
            slow_fill(view, 1)
        del view, owner
        group.synchronize()
        assert alive() and not theirs.done
        group.close()
        assert theirs.done and not alive()

    run(1, body, "cuda")


@pytest.mark.gpu
def test_another_gpu_is_refused(monkeypatch):
    import cupy

    def body(group):
        x = put(group, [1])
        elsewhere = cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address(x), 4, x, device_id=1), 0)
        with pytest.raises(ValueError, match="x must be on GPU 0, got one on GPU 1"):
            group.all_reduce(cupy.ndarray(1, "f4", elsewhere))
        with monkeypatch.context() as patch, pytest.raises(ValueError, match="the group is on GPU 1"):
            patch.setattr(group._context, "gpu", 1)
            group.all_reduce(x)

    run(1, body, "cuda")


def test_a_graph_of_foreign_arrays(device):
    def body(group):
        partial, lse, out = (
            put(group, np.ones((1, 2, 8))),
            put(group, [[0, 0]]),
            put(group, np.ones((1, 1, 8))),
        )
        graph = group.capture(lambda: dcp.combine(Foreign(partial), Foreign(lse), group, out=Foreign(out)))
        partial.fill(group.rank)
        graph.replay(), group.synchronize()
        assert row_values(out) == [0.5]

    run(2, body, device)


def test_a_graph_of_a_jax_array(device):
    def body(group):
        x = in_jax(device, np.full(3, 1 + group.rank, "f4"))
        out = group.capture(lambda: group.all_reduce(x)).replay()
        group.synchronize()
        assert host(out).tolist() == [3] * 3

    run(2, body, device)


def test_a_capsule_that_says_whether_it_is_writable_is_believed():
    """Only without that flag do we go by the library."""
    new, old = (type("Array", (kind,), {"__module__": "jax"}) for kind in (Foreign, Old))
    assert dcp.from_dlpack(new(np.ones(1))).flags.writeable
    assert not dcp.from_dlpack(old(np.ones(1))).flags.writeable

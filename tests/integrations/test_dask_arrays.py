import os
import pickle

import einops
import numpy as np
import pytest

import permutile as pt
from permutile import language as tl

da = pytest.importorskip("dask.array")

VALUES = np.random.default_rng(0).standard_normal((6, 10, 12)).astype(np.float32)
CHUNKS = (4, (3, 7), 5)


def assert_computes(result, expected):
    """Also that every block has the shape and dtype that the graph promises."""
    assert isinstance(result, da.Array)
    da.assert_eq(result, expected, rtol=0, atol=0, scheduler="synchronous")


@pytest.fixture
def x():
    return da.from_array(VALUES, CHUNKS)


def test_calls_are_lazy_and_run_one_kernel_for_each_block(x):
    before = pt.cache_info().launches
    results = pt.permute(x, (-1, 0, 1)), pt.elementwise(lambda v: v + 1, x)
    pt.rearrange(x, "a b (c d) -> (d a) b c", d=3)
    assert pt.cache_info().launches == before
    da.compute(*results, scheduler="threads")
    assert pt.cache_info().launches == before + 2 * x.npartitions
    assert results[0].chunks == (x.chunks[2], x.chunks[0], x.chunks[1])
    assert_computes(results[0], VALUES.transpose(2, 0, 1))


def test_a_cast_and_odd_shapes(x):
    assert_computes(pt.permute(x, dtype="float16"), VALUES.T.astype(np.float16))
    assert_computes(pt.permute(x.max()), VALUES.max())
    assert_computes(pt.permute(x[:0]), VALUES[:0].T)
    assert_computes(pt.rearrange(x[:0], "a b (c d) -> (b d) a c", d=2), np.empty((20, 0, 6), np.float32))


def test_unknown_extents(x):
    selected, expected = x[x[:, 0, 0] > 0], VALUES[VALUES[:, 0, 0] > 0]
    np.testing.assert_array_equal(pt.permute(selected).compute(), expected.T)
    np.testing.assert_array_equal(pt.elementwise(lambda v: v + 1, selected).compute(), expected + 1)
    with pytest.raises(pt.ArgumentError, match="compute_chunk_sizes"):
        pt.rearrange(selected, "a b c -> (a b) c")


@pytest.mark.parametrize(
    ("pattern", "sizes"),
    [
        ("a b c -> c a b", {}),
        ("a b c -> (a b c)", {}),
        ("a (b q) c -> (a b) (q c)", {"q": 2}),
        ("(a p) (b q) (c r) -> (a b c) (p q r)", {"p": 3, "q": 5, "r": 4}),
        ("... (c r u) -> () r ... u c", {"r": 3, "u": 1}),
        ("a (b q) c -> (q a) 1 (c b)", {"q": 2}),
    ],
)
def test_rearrange(x, pattern, sizes):
    assert_computes(pt.rearrange(x, pattern, **sizes), einops.rearrange(VALUES, pattern, **sizes))


def test_elementwise_broadcasts_over_other_chunks_arrays_and_scalars(x):
    row, column = VALUES[0, 0], VALUES[:, :1, :1]
    result = pt.elementwise(
        lambda scale, a, b, c, d, e: scale * a + b - c * d + e,
        0.1,
        pt.view(row)[::-1],
        x,
        x.rechunk((3, 10, 7)),
        da.from_array(column, 2),
        x.max(),
    )
    assert_computes(result, 0.1 * row[::-1] + VALUES - VALUES * column + VALUES.max())
    assert_computes(pt.elementwise(lambda v, s: v * s, x, np.float64(2)), VALUES * np.float64(2))
    assert_computes(pt.elementwise(lambda v: v > 0, x, dtype="uint8"), (VALUES > 0).astype(np.uint8))


def test_graphs_of_different_calls_do_not_share_keys(x):
    results = [pt.elementwise(lambda v, s, k=k: v * s + k, x, s) for k in (1, 2) for s in (1.0, 2.0)]
    results += [pt.permute(x), pt.permute(x, (1, 2, 0)), pt.permute(x, dtype="float64")]
    assert len({result.name for result in results}) == len(results)


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda x: pt.permute(x, (0, 1)), pt.ArgumentError),
        (lambda x: pt.permute(x, out=VALUES.T.copy()), pt.ArgumentError),
        (lambda x: pt.permute(VALUES.T, out=x), pt.UnsupportedError),
        (lambda x: pt.permute(x.astype(object)), pt.UnsupportedError),
        (lambda x: pt.permute(da.ma.masked_less(x, 0)), pt.UnsupportedError),
        (lambda x: pt.permute(x * 1j, dtype="float32"), pt.PermutileError),
        (lambda x: pt.rearrange(x, "a b -> b a"), pt.ArgumentError),
        (lambda x: pt.elementwise(lambda a, b: a + b, x, x[:, :3]), pt.ArgumentError),
        (pt.copy, pt.UnsupportedError),
        (pt.contiguous, pt.UnsupportedError),
        (pt.view, pt.UnsupportedError),
    ],
)
def test_errors_come_before_any_computing(x, call, error):
    with pytest.raises(error):
        call(x)


def test_a_cluster_of_worker_processes(x):
    distributed = pytest.importorskip("distributed")

    @pt.kernel
    def magnitude(dst, src):
        dst.store(tl.abs(src.load_like(dst)))

    def by_kernel(block):
        out = np.empty_like(block)
        magnitude(pt.partition(out, (2, 4, 8)), block)
        return out

    plan = pickle.loads(pickle.dumps(pt.PermutePlan(VALUES.shape, (1, 2, 0), "float32")))
    lazy = [
        pt.permute(x, (2, 0, 1)),
        pt.rearrange(x, "a b (c d) -> (d a) b c", d=3),
        pt.elementwise(lambda v, scale: tl.maximum(v, 0) * scale, x, 2.0),
        x.map_blocks(by_kernel, meta=x._meta),
    ]
    expected = [
        VALUES.transpose(2, 0, 1),
        einops.rearrange(VALUES, "a b (c d) -> (d a) b c", d=3),
        np.maximum(VALUES, 0) * 2,
        np.abs(VALUES),
        VALUES.transpose(1, 2, 0),
    ]
    before = pt.cache_info().launches
    local = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"},
    }
    with (
        distributed.LocalCluster(n_workers=2, threads_per_worker=2, processes=True, **local) as cluster,
        distributed.Client(cluster) as client,
    ):
        results = client.gather([*client.compute(lazy), client.submit(plan, VALUES)])
        launches = dict(client.run(lambda: (os.getpid(), pt.cache_info().launches)).values())
    for result, values in zip(results, expected, strict=True):
        np.testing.assert_array_equal(result, values, strict=True)
    assert len(launches) == 2 and os.getpid() not in launches and sum(launches.values()) > 3 * x.npartitions
    assert pt.cache_info().launches == before

"""Names that Triton, cuTile or NumPy have and this library lacks, each with what to write instead."""

from collections.abc import Mapping


def _table(advice: Mapping[str, str]) -> dict[str, str]:
    return {name: text for names, text in advice.items() for name in names.split()}


_DTYPES = "float16 bfloat16 float32 float64 int8 int16 int32 int64 uint8 uint16 uint32 uint64 int1 bool_"
_FLOAT8 = "float8e4nv float8e5 float8_e4m3fn float8_e5m2"

IN_KERNELS = _table(
    {
        "program_id bid": "Use tl.block_index()[axis]",
        "num_programs num_blocks": "Use tl.grid()[axis]",
        "num_tiles": "Use x.partition(tile_shape).counts[axis]",
        "constexpr Constant": "Make it a keyword-only parameter, as in def f(dst, x, *, size)",
        "tensor Tile Array dtype": "Parameters need no annotation. A dtype is NumPy's, or its name",
        f"{_DTYPES} {_FLOAT8}": 'Name a dtype with a string, as in "float32" or "float8_e4m3fn"',
        "tfloat32": 'Use tl.dot(a, b, precision="tf32")',
        "arange": "Use start + tl.iota(count)",
        "load": "Use x.load_like(dst), x.partition(shape).load(index), x.load(origin, shape) or x.gather",
        "store": "Use dst.store(tile), or dst.scatter(indices, tile) on a pt.scattered array",
        "gather": "Use x.gather(indices) on an array, or tl.take_along_axis(tile, indices, axis) on a tile",
        "scatter": "Pass the array as pt.scattered(array), and use dst.scatter(indices, values)",
        "make_block_ptr advance make_tensor_descriptor": "Use x.load(origin, shape, pad=0) or x.partition",
        "PaddingMode": "Use pad=0, or pad=-math.inf, in the load",
        "atomic_add atomic_min atomic_max atomic_and atomic_or atomic_xor": (
            'Pass the array as pt.scattered(array, op), with an op such as "add", and use dst.scatter'
        ),
        "atomic_cas atomic_xchg": "No block reads what another writes. Use pt.scattered, and two launches",
        "histogram": 'Pass pt.scattered(counts, "add"), and use counts.scatter((tile,), 1)',
        "associative_scan": "Use tl.scan(fn, x, axis)",
        "xor_sum": "Use tl.reduce(lambda a, b: a ^ b, x, axis)",
        "mma matmul": "Use tl.dot(a, b, acc), or a @ b",
        "dot_scaled mma_scaled": "Convert and scale the operands, and use tl.dot",
        "softmax": "Divide tl.exp(x - tl.max(x, axis, keepdims=True)) by its tl.sum",
        "mean": "Use tl.sum(x, axis) / count",
        "randint randint4x": "Use tl.random_bits(seed, index)",
        "ones": "Use tl.full(shape, 1, dtype)",
        "zeros_like": "Use tl.zeros(x.shape, x.dtype)",
        "cat": "Use tl.concatenate(tiles, axis)",
        "join": "Use tl.stack([a, b], axis=-1)",
        "interleave": "Use tl.stack([a, b], axis=-1), and reshape that",
        "split": "Use x[..., 0] and x[..., 1]",
        "extract": "Slice the tile, as in x[:16, 32:]",
        "flip": "Slice the tile, as in x[..., ::-1]",
        "expand_dims": "Index with None, as in x[:, None]",
        "reshape view ravel": "Use x.reshape(shape)",
        "permute trans transpose": "Use x.permute(axes), or x.T",
        "broadcast broadcast_to": "Use x.broadcast_to(shape). Operators broadcast by themselves",
        "cast astype to": "Use x.astype(dtype), or x.view(dtype) for the bits",
        "bitcast": "Use x.view(dtype)",
        "cdiv": "Use -(-a // b), or x.partition(tile_shape).counts",
        "clamp": "Use tl.clip(x, min, max)",
        "atan2": "Use tl.arctan2(y, x)",
        "tan sinh cosh": "Write it with tl.sin and tl.cos, or with tl.exp and tl.expm1",
        "sqrt_rn": "Use tl.sqrt, which is correctly rounded",
        "add sub mul truediv floordiv mod pow div_rn fdiv negative": "Use operators, such as + and **",
        "equal not_equal less less_equal greater greater_equal": "Use Python's operators, such as == and <",
        "bitwise_and bitwise_or bitwise_xor bitwise_not bitwise_lshift bitwise_rshift": "Use & | ^ ~ << >>",
        "umulhi": 'Use (a.astype("uint64") * b) >> 32',
        "math extra libdevice": "The functions are in tl itself, as in tl.tanh(x)",
        "range static_range static_iter": "Use Python's range. A loop over constants is unrolled",
        "static_assert": "Use Python's assert, on constants",
        "static_print static_eval": "Use plain Python, which runs on constants while compiling",
        "device_print printf": "Use tl.print(*items)",
        "device_assert assert_": "Use tl.require, for facts about shapes and arguments",
        "assume multiple_of assume_divisible_by": "Use tl.require(n % 16 == 0), which the host checks",
        "max_contiguous max_constancy debug_barrier": "Leave it out: the compiler works this out",
        "swizzle2d": 'Use @pt.kernel(hints={"block_order": ...})',
        "inline_asm_elementwise": "A kernel holds no assembly, since it runs on every target",
    }
)

ON_THE_HOST = _table(
    {
        "jit": "Use @pt.kernel",
        "function": "A kernel may call any Python function, with no decorator",
        "launch": "Call the kernel, as in f(pt.partition(out, tile_shape), x). The tiles give the grid",
        "autotune tune heuristics Config": "Use @pt.kernel(tune=True)",
        "cdiv": "Use -(-a // b). pt.partition and pt.blocks compute the grid themselves",
        "next_power_of_2": "Leave it out: a tile may have any extent",
        "transpose moveaxis movedim swapaxes permute_dims": "Use pt.permute(x, axes), which names every axis",
        "ascontiguousarray": "Use pt.contiguous(x)",
        "cat concat": "Use pt.concatenate(arrays, axis)",
        "empty_like zeros_like ones_like full_like": "Pass like=x, as in pt.zeros(x.shape, like=x)",
        "matmul tensordot": "Use pt.einsum",
    }
)


def missing(module: str, name: str, advice: Mapping[str, str]) -> AttributeError:
    instead = f". {advice[name]}." if name in advice else ""
    return AttributeError(f"module {module!r} has no attribute {name!r}{instead}")

import numpy as np
import pytest

import permutile as pt
from permutile import arrays

torch = pytest.importorskip("torch")

on_both = pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

QUANTISED = (torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4)
DTYPES = sorted(
    {v for v in vars(torch).values() if isinstance(v, torch.dtype) and v not in QUANTISED}, key=str
)


def noise(*shape, dtype=torch.float32, where="cpu"):
    return torch.randn(shape, dtype=dtype, generator=torch.Generator().manual_seed(0)).to(where)


@on_both
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_moves_bit_for_bit(where):
    for dtype in DTYPES:
        bits = torch.randint(0, 256, (3, 4, 5, dtype.itemsize), dtype=torch.uint8, device=where)
        result = pt.permute(bits.view(dtype)[..., 0], (2, 0, 1))
        assert (result.dtype, result.device, result.is_contiguous()) == (dtype, bits.device, True)
        assert torch.equal(result[..., None].view(torch.uint8), bits.permute(2, 0, 1, 3)), dtype


@on_both
def test_conjugate_and_negative_bits_give_the_logical_values(where):
    z = noise(5, 7, dtype=torch.complex64, where=where)
    for x in (z, z.conj(), z.imag, z.conj().imag):
        assert torch.equal(pt.permute(x), x.T)
        assert torch.equal(pt.copy(pt.view(x)[::-1]), x.flip(0))
        assert pt.contiguous(x).is_contiguous() and torch.equal(pt.contiguous(x), x)
    before = z.clone()
    with pytest.raises(pt.ArgumentError, match="conjugate"):
        pt.copy(before, out=z.conj())
    assert torch.equal(z, before)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda x: x.to("meta"), "meta"),
        (lambda x: x.to("meta").requires_grad_(), "meta"),
        (lambda x: x.to_sparse(), "sparse"),
        (lambda x: x.to_sparse().requires_grad_(), "sparse"),
        (lambda x: x.to_sparse_csr(), "sparse"),
        (lambda x: torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), "quantised"),
        (lambda x: torch.nested.nested_tensor([x, x[1:]]), "nested"),
        (lambda x: torch.masked.masked_tensor(x, x > 0), "MaskedTensor"),
    ],
)
def test_tensors_that_strides_do_not_describe(make, cause):
    x = noise(3, 4)
    pt.permute(x)
    with pytest.raises(pt.UnsupportedError, match=cause):
        pt.permute(make(x))


def test_a_tensor_whose_storage_was_released_is_refused():
    x = noise(4, 4)[1:]
    pt.permute(x)
    x.untyped_storage().resize_(0)
    with pytest.raises(pt.ArgumentError, match="storage"):
        pt.permute(x)


def test_a_parameter_is_plain_where_no_gradient_is_recorded():
    weight = torch.nn.Parameter(noise(3, 4))
    with torch.no_grad():
        result = pt.permute(weight)
        pt.fill(weight, 2.0)
    assert type(result) is torch.Tensor and not result.requires_grad
    assert torch.equal(result, noise(3, 4).T) and (weight == 2).all()


def test_inference_tensors():
    with torch.inference_mode():
        x, out = noise(3, 4), torch.empty(4, 3)
        assert pt.permute(x, out=out) is out
    assert torch.equal(out, x.T) and torch.equal(pt.permute(x), x.T)


@pytest.mark.parametrize(
    "write",
    [
        lambda t: pt.permute(noise(4, 3), out=t),
        lambda t: pt.fill(pt.view(t)[0], 1.0),
        lambda t: pt.elementwise(lambda v: v + 1, t, out=t),
    ],
)
def test_autograd_notices_a_write_cold_and_warm(write):
    for _ in range(2):
        saved, weight = noise(3, 4), noise(3, 4).requires_grad_()
        loss = (saved * weight).sum()
        write(saved)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_the_result_has_the_type_of_the_first_operand_that_is_not_numpys():
    x = noise(3, 4)
    total = pt.elementwise(lambda a, b: a + b, x.numpy(), pt.view(x)[::-1])
    assert isinstance(total, torch.Tensor) and torch.equal(total, x + x.flip(0))
    assert pt.contiguous(x, "F").stride() == (1, 3)
    assert pt.zeros(2, like=x, dtype=torch.bfloat16).dtype == torch.bfloat16


def test_a_result_that_torch_cannot_hold_is_numpys():
    result = pt.permute(noise(3, 4), dtype=">f4")
    assert isinstance(result, np.ndarray) and result.dtype == ">f4"
    np.testing.assert_array_equal(result, noise(3, 4).numpy().T)


def test_the_default_device_does_not_move_a_result():
    x = noise(3, 4)
    with torch.device("meta"):
        results = [pt.permute(x) for _ in range(2)]
    assert all(torch.equal(result, x.T) for result in results)


@on_both
def test_device_objects(where):
    expected = "cpu" if where == "cpu" else f"cuda:{torch.cuda.current_device()}"
    assert arrays.as_device(torch.device(where)) == arrays.as_device(noise(1, where=where).device) == expected
    with pytest.raises(pt.ArgumentError, match="not a device"):
        arrays.as_device(torch.device("meta"))

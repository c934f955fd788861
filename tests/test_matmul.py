"""matmul: ranks, broadcast batches, and batch dimensions that do not merge."""

import re
from functools import partial

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import hipgrad
from hipgrad._measure import peak_bytes
from hipgrad._tuning import tuned
from support import (
    BOTH,
    DEVICE,
    DTYPES,
    HALVES,
    any_layout,
    assert_accurate,
    assert_step_accurate,
    emulating,
    kernels_of,
    laid_out,
    opinfo_samples,
    pairwise,
    randn,
)
from test_gemm import forcing

matmul = partial(hipgrad.matmul, algo="hip")

# (m, n, k) for each kernel that addresses several batch dimensions.
SIZES = {
    "tiles": (72, 40, 200),
    "split-tiles": (40, 33, 1100),
    "boxes": (40, 48, 32),
    "odd-boxes": (49, 35, 33),
    "threads": (3, 20, 12),
    "column-threads": (37, 1, 21),
    "outer": (19, 24, 3),
}


def heads(*shape, dtype):
    """The view that attention takes: its last batch dimension lies between rows and columns."""
    *outer, count, rows, columns = shape
    return randn(*outer, rows, count, columns, dtype=dtype).transpose(-3, -2)


def check(a, b, *, algo="hip", grad_layout=lambda grad: grad):
    ours = partial(hipgrad.matmul, algo=algo)
    assert_step_accurate(ours, torch.matmul, [a, b], grad_layout)
    assert ours(a, b).is_contiguous()


@pairwise(kernel=SIZES, dtype=DTYPES, tiny=BOTH)
def test_head_views_through_each_strategy(kernel, dtype, tiny):
    m, n, k = SIZES[kernel]
    a, b = heads(2, 3, m, k, dtype=dtype), heads(2, 3, n, k, dtype=dtype).mT
    with tuned(forcing(kernel.split("-")[-1])):
        check(a, b, grad_layout=lambda grad: laid_out(grad, order=[0, 2, 1, 3]))


@pytest.mark.kernels
@pytest.mark.parametrize("count", [6, 7])
def test_boxes_stay_within_one_sequence(count):
    """There are so many entries that a block would take more than `count`."""
    a = heads(4000 if DEVICE == "cuda" else 20, count, 24, 40, dtype=torch.bfloat16)
    with emulating(tiny=True), tuned(forcing("boxes")):
        assert_accurate(matmul(a, a.mT), a.double() @ a.double().mT)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_outer_stride_alone_is_misaligned(dtype):
    a = randn(3, 2 * 72 * 200 + 1, dtype=dtype)[:, :-1].unflatten(1, (2, 72, 200))
    check(a, randn(3, 2, 200, 40, dtype=dtype))


@pytest.mark.parametrize("algo", ["hip", "blas"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((2, 1, 5, 8), (3, 8, 6)),
        ((2, 1, 2, 5, 8), (3, 1, 8, 6)),
        ((2, 1, 2, 1, 5, 8), (2, 1, 3, 8, 6)),  # too many dimensions to read in place
        ((2, 3, 5, 8), (8, 6)),
        ((2, 3, 2, 40), (2, 1, 40, 30)),
        ((30, 40), (2, 3, 40, 2)),
        ((5, 8), (2, 3, 8, 6)),
        ((0, 3, 5, 8), (3, 8, 6)),
        ((2, 0, 5, 8), (8, 6)),
        ((2, 1, 5, 0), (3, 0, 6)),
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_broadcast(left, right, algo, dtype):
    a, b = randn(*left, dtype=dtype), randn(*right, dtype=dtype)
    check(a, b, algo=algo)
    check(*(laid_out(x, order=range(x.dim())[::-1]) for x in (a, b)), algo=algo)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("shared_is_left", BOTH)
@pytest.mark.parametrize(
    ("shape", "terms"), [((4,), 3), ((4, 4), 3), ((3, 4, 4), 1), ((1, 3, 4, 4), 1)]
)
def test_gradient_of_a_shared_half_matrix_is_rounded_once(shape, terms, shared_is_left, dtype):
    """Two entries give 100000 and -99000, which overflow float16 and round in bfloat16."""
    shared = torch.ones(shape, dtype=dtype, device=DEVICE, requires_grad=True)
    x = torch.ones(2, 3, 1001, 4, dtype=dtype, device=DEVICE)[:, :, 1:]
    result = matmul(shared, x.mT) if shared_is_left else matmul(x, shared)
    grad = torch.full_like(result, 100)
    grad[1] = -99
    (found,) = torch.autograd.grad(result, shared, grad)
    assert torch.equal(found, torch.full_like(shared, 1000 * terms))


BROADCAST_SHAPES = [(2, 1, 2, 9, 4), (1, 3, 2, 4, 7)]


def broadcast_product(a, b):
    """The operator that `matmul` calls for half types. In float64 it can be checked closely."""
    return torch.ops.hipgrad._broadcast_product(a, b, "hip")


def test_derivatives_of_the_broadcast_product():
    shapes = [(2, 1, 2, 3), (1, 2, 3, 2)]
    inputs = [randn(*shape, dtype=torch.float64).requires_grad_() for shape in shapes]
    assert torch.autograd.gradcheck(
        broadcast_product,
        inputs,
        check_forward_ad=True,
        check_batched_grad=True,
        check_batched_forward_grad=True,
    )
    assert torch.autograd.gradgradcheck(
        broadcast_product, inputs, check_fwd_over_rev=True, check_batched_grad=True
    )


def test_transforms_of_the_broadcast_product():
    a, b = (randn(*shape, dtype=torch.float64) for shape in BROADCAST_SHAPES)

    def gradients(product):
        of_loss = torch.func.grad(lambda a, b: product(a, b).sin().sum(), argnums=(0, 1))
        return torch.vmap(of_loss, in_dims=(0, None))(torch.stack([a, 2 * a]), b)

    torch.testing.assert_close(gradients(broadcast_product), gradients(torch.matmul))


def test_compiled_autograd_of_the_broadcast_product():
    torch.compiler.reset()
    inputs = [randn(*shape, dtype=torch.float64).requires_grad_() for shape in BROADCAST_SHAPES]
    expected = torch.autograd.grad(torch.matmul(*inputs).sin().sum(), inputs)
    loss = broadcast_product(*inputs).sin().sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    torch.testing.assert_close(tuple(x.grad for x in inputs), expected)


def test_opcheck_of_the_broadcast_product():
    inputs = [randn(*shape).requires_grad_() for shape in BROADCAST_SHAPES]
    torch.library.opcheck(torch.ops.hipgrad._broadcast_product, (*inputs, "hip"))


@given(st.data())
def test_any_rank_and_layout(data):
    batch = data.draw(st.lists(st.integers(1, 3), max_size=3))
    m, n, k = (data.draw(st.sampled_from([1, 8, 32]) | st.integers(1, 40)) for _ in range(3))
    torch.manual_seed(m + n + k)
    dtype = data.draw(st.sampled_from(DTYPES))

    def operand(matrix):
        shape = [*(data.draw(st.sampled_from([size, size, 1])) for size in batch), *matrix]
        rank = data.draw(st.integers(1, len(shape)))
        return data.draw(any_layout(randn(*(shape[-rank:] if rank > 1 else [k]), dtype=dtype) + 2))

    check(
        operand((m, k)), operand((k, n)), grad_layout=lambda grad: data.draw(any_layout(grad + 2))
    )


def test_opinfo_samples():
    for sample in opinfo_samples("matmul", torch.float64):
        arguments = (sample.input, *sample.args)
        torch.testing.assert_close(matmul(*arguments), torch.matmul(*arguments))


def test_opcheck():
    for shapes in [((2, 1, 3, 4), (2, 4, 5)), ((2, 3, 4), (4,)), ((9, 8), (2, 8, 2))]:
        inputs = tuple(randn(*shape).requires_grad_() for shape in shapes)
        torch.library.opcheck(torch.ops.hipgrad.matmul, inputs)


@pytest.mark.kernels
def test_shared_weights_need_no_sum_over_the_batch():
    x, weights = randn(4, 6, 5, 64).requires_grad_(), randn(64, 48).requires_grad_()
    assert hipgrad.explain(matmul, x, weights) == hipgrad.explain(matmul, x.view(-1, 64), weights)


@pytest.mark.kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_attention_is_read_in_place(dtype):
    queries, keys = heads(2, 3, 256, 64, dtype=dtype), heads(2, 3, 256, 64, dtype=dtype)
    scores = partial(hipgrad.matmul, queries, keys.mT)
    assert re.fullmatch(r"gemm_(tiles|boxes)_kernel.*", kernels_of(scores))
    if DEVICE == "cuda":
        assert peak_bytes(scores, DEVICE) <= 1.05 * scores().nbytes


BAD_SHAPES = [((), (3,)), ((3,), ()), ((3,), (4,)), ((2, 3), (2, 3)), ((2, 4, 3), (3, 3, 4))]


@pytest.mark.parametrize(("left", "right"), BAD_SHAPES)
def test_bad_shapes(left, right):
    message = f"hipgrad.matmul: input and other must .* {re.escape(f'{[*left]} and {[*right]}')}"
    with pytest.raises(RuntimeError, match=message):
        matmul(randn(*left), randn(*right))


def test_bad_types():
    with pytest.raises(RuntimeError, match=r"other must have dtype torch\.float32"):
        matmul(randn(3), randn(3).half())
    with pytest.raises(ValueError, match='but is "fast"'):
        hipgrad.matmul(randn(3), randn(3), algo="fast")

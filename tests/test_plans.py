"""The plans as pure functions: dry runs of random problems, on the limits of cards that we lack."""

import math
import random
from functools import partial

import pytest
import torch

import hipgrad
from hipgrad._explain import dry_run
from support import DEVICE, DTYPES, EMULATED, TARGET, emulator

pytestmark = pytest.mark.kernels

NVIDIA, CDNA, RDNA = range(3)
FIELDS = [
    "architecture",
    "wave_size",
    "compute_units",
    "shared_bytes",
    "cluster_blocks",
    "max_blocks",
]
CARDS = {
    "MI300X": (CDNA, 64, 304, 64 << 10, 1, 2**22 - 1),
    "MI355X": (CDNA, 64, 256, 160 << 10, 1, 2**22 - 1),
    "MI250": (CDNA, 64, 104, 64 << 10, 1, 2**22 - 1),
    "RX7900": (RDNA, 32, 96, 64 << 10, 1, 2**22 - 1),
    "H100": (NVIDIA, 32, 132, 227 << 10, 8, 2**31 - 1),
}
PROBLEMS = 500  # for each family and card
MOST_ELEMENTS = 2**27
MIB = 2**20


def size(rng, most):
    drawn = round(math.exp(rng.uniform(0, math.log(most))))
    return rng.choice([drawn, drawn, 1 << drawn.bit_length() - 1, -(-drawn // 8) * 8])


def shape_of(rng):
    rank = rng.randint(1, 5)
    return [size(rng, [2**27, 2**22, 2**14, 1024, 256][rank - 1]) for _ in range(rank)]


def softmax(rng):
    shape = shape_of(rng)
    function = partial(
        hipgrad.softmax, dim=rng.sample(range(len(shape)), min(len(shape), rng.choice([1, 1, 2])))
    )
    return function, [shape], math.prod(shape), lambda inputs, result: MIB + inputs / 4


def masked_softmax(rng):
    shape = shape_of(rng)
    mask = [rng.choice([size, 1]) for size in shape]
    causal = len(shape) > 1 and rng.random() < 0.3
    dim = -1 if causal else rng.randrange(len(shape))
    function = partial(hipgrad.masked_softmax, dim=dim, is_causal=causal)
    return function, [shape, mask], math.prod(shape), lambda inputs, result: 16 * MIB + inputs / 4


def cross_entropy(rng):
    shape = [size(rng, 1024), *shape_of(rng)[:4]]
    smoothing, weighted = rng.choice([0, 0.1]), rng.random() < 0.3

    def function(x):
        target = torch.empty(x.select(1, 0).shape, dtype=torch.long, device=DEVICE)
        weight = torch.empty(x.shape[1], device=DEVICE) if weighted else None
        return hipgrad.cross_entropy(x, target, weight, label_smoothing=smoothing)

    return function, [shape], math.prod(shape), lambda inputs, result: MIB + inputs / 4


def elementwise(rng):
    full = shape_of(rng)
    shapes = [[size if rng.random() < chance else 1 for size in full] for chance in (0.8, 0.5)]
    function = rng.choice([hipgrad.add, hipgrad.mul, hipgrad.div])
    return function, shapes, math.prod(full), lambda inputs, result: 16 * MIB + result / 20


def reorder(rng):
    shape = shape_of(rng)
    function = partial(hipgrad.reorder, order=rng.sample(range(len(shape)), len(shape)))
    return function, [shape], math.prod(shape), lambda inputs, result: 0


def baddbmm(rng):
    b, m, n, k = size(rng, 2**16), size(rng, 4096), size(rng, 4096), size(rng, 2**16)
    shapes = [[rng.choice([side, 1]) for side in (b, m, n)], (b, m, k), (b, k, n)]
    function = partial(hipgrad.baddbmm, algo="hip")
    return function, shapes, b * m * n, lambda inputs, result: 64 * MIB + inputs + result


def distance(rng):
    batch, features = rng.choice([1, size(rng, 4096)]), size(rng, 8192)
    rows = [size(rng, 2**18), size(rng, 2**14)][rng.randint(0, 1) :]
    shapes = [(rng.choice([batch, batch, 1]), count, features) for count in rows]
    function = partial([hipgrad.pdist, hipgrad.cdist][len(rows) - 1], p=rng.choice([1, 2, 2, 2.5]))
    return (
        function,
        shapes,
        batch * rows[0] * rows[-1],
        lambda inputs, result: 64 * MIB + 8 * inputs,
    )


def two_sets(rng, most_features):
    batch, features = rng.choice([1, size(rng, 4096)]), size(rng, most_features)
    shapes = [(batch, size(rng, 2**18), features) for _ in range(2)]
    # Pairs are not stored, so there may be more of them.
    return shapes, batch * shapes[0][1] * shapes[1][1] // 8


def knn(rng):
    (shapes, pairs), k, p = two_sets(rng, 4096), size(rng, 1024), rng.choice([1, 2, 2, 2])
    shapes[1] = (rng.choice([shapes[1][0], 1]), *shapes[1][1:])
    k = min(k, shapes[1][1])
    elements = max(pairs, math.prod(shapes[0][:2]) * k)
    return (
        lambda a, b: hipgrad.knn(a, b, k, p)[0],
        shapes,
        elements,
        lambda inputs, result: 64 * MIB + 8 * inputs,
    )


def kernel_sums(rng):
    shapes, pairs = two_sets(rng, 32)
    log = rng.random() < 0.5
    function = partial(
        hipgrad.kernel_logsumexp if log else hipgrad.kernel_matmul,
        kernel=rng.choice(["gaussian", "cauchy"]),
    )
    weights = shapes[1][:2] if log else (*shapes[1][:2], size(rng, 12))
    # A dry run does not skip the casts, which would take long on large inputs.
    elements = max(4 * pairs, 1024 * max(map(math.prod, shapes)))
    return function, [*shapes, weights], elements, lambda inputs, result: 64 * MIB + 8 * inputs


def empty(rng, shape, dtype):
    order = rng.sample(range(len(shape)), len(shape)) if rng.random() < 0.3 else range(len(shape))
    return torch.empty_permuted(shape, tuple(order), dtype=dtype, device=DEVICE).requires_grad_()


@pytest.mark.parametrize("card", CARDS)
@pytest.mark.parametrize(
    "family",
    [
        softmax,
        masked_softmax,
        cross_entropy,
        elementwise,
        reorder,
        baddbmm,
        distance,
        knn,
        kernel_sums,
    ],
)
def test_every_launch_is_legal(family, card):
    limits = dict(zip(FIELDS, CARDS[card], strict=True))
    if TARGET == "cuda" and limits["architecture"] != NVIDIA:
        pytest.skip("a CUDA build lays out shared memory for NVIDIA cards")
    torch.use_deterministic_algorithms(False)  # It would fill every new tensor.
    rng, done = random.Random(f"{family.__name__} {card}"), 0
    while done < PROBLEMS:
        function, shapes, elements, allowed = family(rng)
        if max(elements, *map(math.prod, shapes)) > MOST_ELEMENTS:
            continue
        done += 1
        dtype = rng.choice(DTYPES)
        inputs = [empty(rng, shape, dtype) for shape in shapes]
        result, forward = dry_run(partial(function, *inputs), limits)
        grad = torch.empty_like(result)
        _, backward = dry_run(partial(torch.autograd.grad, result, inputs, grad), limits)
        problem = (
            f"{function} {[(x.shape, x.stride()) for x in inputs]} {dtype}\n{forward}\n{backward}"
        )
        assert forward.launches or result.numel() == 0, problem
        for launch in forward.launches + backward.launches:
            if launch.kernel == "blas":
                continue
            assert 0 < launch.blocks <= limits["max_blocks"], problem
            assert 0 < launch.threads <= launch.launch_bound, problem
            assert launch.threads % limits["wave_size"] == 0, problem
            assert launch.shared_bytes <= limits["shared_bytes"], problem
            assert launch.cluster <= limits["cluster_blocks"], problem
            assert launch.blocks % launch.cluster == 0, problem
        workspace = max(forward.workspace_bytes, backward.workspace_bytes)
        assert workspace <= allowed(sum(x.nbytes for x in inputs), result.nbytes), problem


@pytest.mark.skipif(not EMULATED, reason="it tests the emulator")
def test_emulator_refuses_a_block_over_its_launch_bound():
    assert emulator.emulator_accepts(128, 128) & 1
    assert not emulator.emulator_accepts(256, 128) & 1


@pytest.mark.skipif(TARGET != "emulate-gfx1100", reason="it needs the emulated RX 7900 XTX")
def test_rdna_has_two_compute_units_for_each_multiprocessor():
    """The emulated runtime reports 48 of those."""
    a, b = torch.empty(1, 64, 2**16), torch.empty(1, 2**16, 64)
    call = partial(hipgrad.bmm, a, b, algo="hip")
    limits = dict(zip(FIELDS, CARDS["RX7900"], strict=True))
    assert (
        dry_run(call)[1]
        == dry_run(call, limits)[1]
        != dry_run(call, limits | {"compute_units": 48})[1]
    )

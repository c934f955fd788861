"""The plans as pure functions: dry runs of random problems, on the limits of cards that we lack."""

import math
import random
import re
from functools import partial

import pytest
import torch

import hipgrad
from cards import CARDS
from hipgrad._explain import dry_run
from hipgrad._tuning import tuned
from support import DTYPES, TARGET, tf32

pytestmark = pytest.mark.plans

# Each vendor's build lays out shared memory in its own way.
FOR_AMD = TARGET == "rocm" or "gfx" in TARGET
OWN_CARDS = {name: card for name, card in CARDS.items() if card.is_amd == FOR_AMD}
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
        target = torch.empty(x.select(1, 0).shape, dtype=torch.long)
        weight = torch.empty(x.shape[1]) if weighted else None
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
    metric = rng.choice(
        ["minkowski", "minkowski", "cosine", "inner_product"] if p == 2 else ["minkowski"]
    )
    queries = math.prod(shapes[0][:2])
    elements = max(pairs, queries * k)
    return (
        lambda a, b: hipgrad.knn(a, b, k, p, metric=metric)[0],
        shapes,
        elements,
        # This is the manual's bound. The cosine's backward has two more numbers for each neighbour.
        lambda inputs, result: (
            64 * MIB + 8 * inputs + 24 * queries + 8 * result * (metric == "cosine")
        ),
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
    return torch.empty_permuted(shape, tuple(order), dtype=dtype).requires_grad_()


def is_legal(launch, card):
    return launch.kernel == "blas" or (
        0 < launch.blocks * (launch.threads if card.is_amd else 2) < 2**32
        and 0 < launch.threads <= launch.launch_bound
        and launch.threads % card.wave_size == 0
        and launch.shared_bytes <= card.shared_bytes
        and launch.cluster <= card.cluster_blocks
        and launch.blocks % launch.cluster == 0
    )


def check_step(function, inputs, allowed):
    for name, card in OWN_CARDS.items():
        result, forward = dry_run(partial(function, *inputs), card)
        grad = torch.empty_like(result)
        _, backward = dry_run(partial(torch.autograd.grad, result, inputs, grad), card)
        problem = name, function, [(x.shape, x.stride(), x.dtype) for x in inputs]
        launches = forward.launches + backward.launches
        assert forward.launches or result.numel() == 0, problem
        assert [launch for launch in launches if not is_legal(launch, card)] == [], problem
        workspace = max(forward.workspace_bytes, backward.workspace_bytes)
        assert workspace <= allowed(sum(x.nbytes for x in inputs), result.nbytes), problem


FAMILIES = [
    softmax,
    masked_softmax,
    cross_entropy,
    elementwise,
    reorder,
    baddbmm,
    distance,
    knn,
    kernel_sums,
]


def check_random_step(rng, family):
    torch.use_deterministic_algorithms(False)  # It would fill every new tensor.
    while True:
        function, shapes, elements, allowed = family(rng)
        if max(elements, *map(math.prod, shapes)) <= MOST_ELEMENTS:
            break
    dtype = rng.choice(DTYPES)
    check_step(function, [empty(rng, shape, dtype) for shape in shapes], allowed)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_launch_is_legal_on_every_card(family, pytestconfig):
    rng = random.Random(family.__name__)
    for _ in range(2000 if pytestconfig.getoption("--long") else 200):
        check_random_step(rng, family)


def test_a_linear_loss_keeps_its_workspace_on_every_card(pytestconfig):
    torch.use_deterministic_algorithms(False)
    rng = random.Random(0)
    for _ in range(300 if pytestconfig.getoption("--long") else 25):
        tokens, width, classes = size(rng, 2**15), 8 * size(rng, 512), 64 * size(rng, 4096) + 1
        dtype, target = rng.choice(DTYPES), torch.zeros(tokens, dtype=torch.long)
        inputs = [torch.empty(n, width, dtype=dtype, requires_grad=True) for n in (tokens, classes)]
        options = {
            "reduction": rng.choice(["mean", "none"]),
            "label_smoothing": rng.choice([0, 0.1]),
        }
        # The forward may use the memory that the weight's gradient will need.
        allowed = 512 * MIB + inputs[1].nbytes * (options["reduction"] == "mean")
        function = partial(hipgrad.linear_cross_entropy, target=target, **options)
        check_step(function, inputs, lambda *_, allowed=allowed: allowed)


# The matrix kernels ask for the most shared memory, and only on problems that fill a card.
LARGE = {
    "gram_filter": lambda a, b: hipgrad.knn(a, b, 10)[0],
    "gram_pairs": hipgrad.cdist,
    "gemm_tiles": lambda a, b: hipgrad.bmm(a, b.mT, algo="hip"),
}


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("features", [32, 512])
@pytest.mark.parametrize("name", LARGE)
def test_the_largest_tiles_are_legal_on_every_card(name, features, dtype):
    torch.use_deterministic_algorithms(False)
    inputs = [torch.empty(1, 16384, features, dtype=dtype, requires_grad=True) for _ in range(2)]
    check_step(LARGE[name], inputs, lambda inputs, result: 64 * MIB + 8 * inputs)


@pytest.mark.parametrize("name", LARGE)
def test_kernels_are_named_with_their_template_arguments(name):
    torch.use_deterministic_algorithms(False)
    x = torch.empty(1, 16384, 512, dtype=torch.float16)
    card = CARDS["MI300X" if FOR_AMD else "RTX4090"]
    assert {launch.kernel for launch in dry_run(partial(LARGE[name], x, x), card)[1].launches} & {
        f"gram_filter_kernel<{32 if card.is_amd else 64}, false, false>",
        "gram_pairs_kernel<Half, 1, 128>",
        "gemm_tiles_kernel<Half, (Size)1, true>",
    }


def product_kernels(card, b, m, n, k, *, biased, dtype=torch.bfloat16):
    """The kernels of a product's step with `algo="auto"`: forward, and then backward."""
    torch.use_deterministic_algorithms(False)
    shapes = [(n,), (b, m, k), (b, k, n)][not biased :]
    inputs = [torch.empty(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    result, forward = dry_run(partial(hipgrad.baddbmm if biased else hipgrad.bmm, *inputs), card)
    grad = torch.empty_like(result)
    _, backward = dry_run(partial(torch.autograd.grad, result, inputs, grad), card)
    return [launch.kernel for launch in forward.launches + backward.launches]


@pytest.mark.parametrize(
    "sizes",
    [(1, 16384, 3072, 768), (1, 8192, 2048, 8192), (1, 4096, 11008, 4096), (8, 2048, 2048, 4096)],
)
def test_large_aligned_products_go_to_blas_on_every_card(sizes):
    for name, card in OWN_CARDS.items():
        assert product_kernels(card, *sizes, biased=False) == ["blas"] * 3, name


@pytest.mark.parametrize(
    "sizes", [(1, 8192, 8192, 8192), (1, 16384, 3072, 768), (64, 512, 512, 512)]
)
def test_large_float32_products_take_parts_where_those_are_faster(sizes):
    for name, card in OWN_CARDS.items():
        kernels = partial(product_kernels, card, *sizes, biased=False, dtype=torch.float32)
        if name in ("H100", "H100-partition", "A100", "MI355X"):
            assert "blas" not in kernels(), name
            assert sum("parts_kernel" in kernel for kernel in kernels()) >= 3, name
        else:
            assert kernels() == ["blas"] * 3, name
        with tf32():
            assert kernels() == ["blas"] * 3, name


@pytest.mark.parametrize("name", OWN_CARDS)
def test_a_softmax_between_two_layouts_keeps_its_summaries_small(name):
    torch.use_deterministic_algorithms(False)
    x = torch.empty(643, 2, 522, 133, dtype=torch.bfloat16).permute(0, 3, 1, 2)
    call = partial(torch.ops.hipgrad._softmax, x, [0], False, False, 1, False, contiguous=True)
    assert dry_run(call, OWN_CARDS[name])[1].workspace_bytes < x.nbytes / 4


def test_two_sums_of_small_transposed_boxes_keep_their_workspace():
    torch.use_deterministic_algorithms(False)
    a = torch.empty(8, 48, 32, 128, 1, requires_grad=True)
    b = torch.empty_permuted((8, 1, 1, 128, 64), (2, 1, 4, 3, 0), requires_grad=True)
    with tuned({"elementwise.strategy": "boxes", "elementwise.box_bytes": 8 << 10}):
        check_step(hipgrad.mul, [a, b], lambda inputs, result: 16 * MIB + result / 20)


def test_a_sum_whose_result_outweighs_its_inputs_keeps_its_workspace():
    shapes = [(4, 26463, 1), (4, 1656, 1), (4, 1656, 16)]
    inputs = [torch.empty(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    function = partial(hipgrad.kernel_matmul, kernel="cauchy")
    check_step(function, inputs, lambda inputs, result: 64 * MIB + 8 * inputs)


def test_a_bias_keeps_no_deep_product_from_blas():
    """Only WGMMA is fast enough to pay for a K of some thousands with the pass that it saves."""
    for name, card in OWN_CARDS.items():
        k = 16384 if card.architecture == "9.0" else 4096
        assert product_kernels(card, 1, 4096, 4096, k, biased=True)[0] == "blas", name


@pytest.mark.skipif(FOR_AMD, reason="AMD's BLAS takes misaligned rows")
@pytest.mark.parametrize("name", ["A100", "RTX4090", "H100"])
def test_an_odd_vocabulary_is_padded_for_the_larger_tiles(name):
    """The weight is copied in each direction, and the incoming gradient once for both products."""
    kernels = "\n".join(product_kernels(CARDS[name], 1, 4096, 50257, 768, biased=False))
    assert len(re.findall("reorder", kernels)) == 3, kernels
    assert len(re.findall(r"gemm_tiles_kernel<.*Size\)[12], true>", kernels)) == 3, kernels

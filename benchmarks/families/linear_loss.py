"""linear_cross_entropy on the heads of language models."""

from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn import functional

import hipgrad
from draws import Draws
from hipgrad._measure import Function
from workload import Family, Work, Workload, materialized, randn, some, type_name

_CHECKED_TOKENS = 1024  # in each chunk of the reference


def _row(tokens: int, width: int, classes: int, dtype: torch.dtype = torch.bfloat16) -> Workload:
    held: list[Tensor] = []

    def inputs() -> list[Tensor]:
        held[:] = [(randn([tokens], torch.float32).abs() * 2**22).long() % classes]
        return [randn([tokens, width], dtype), randn([classes, width], dtype) * (2 / width**0.5)]

    def target() -> Tensor:
        return materialized(held[0])

    def checked_classes() -> Tensor:
        return torch.cat([some(classes), target()[some(tokens)]])

    def reference(inputs: Sequence[Tensor], grad: Tensor, _: Tensor) -> Sequence[Tensor]:
        weight, chosen = inputs[1].double(), checked_classes()
        loss, of_weight = weight.new_zeros(()), torch.zeros_like(weight[chosen])
        of_input = []
        for x, labels in zip(
            *(t.split(_CHECKED_TOKENS) for t in (inputs[0], target())), strict=True
        ):
            logits = (x.double() @ weight.T).requires_grad_()
            share = functional.cross_entropy(logits, labels, reduction="sum") / tokens
            (terms,) = torch.autograd.grad(share, logits, grad.double())
            loss += share.detach()
            of_weight += terms[:, chosen].T @ x.double()
            of_input.append(terms[:4] @ weight)
        return loss, torch.cat(of_input), of_weight

    def sample(found: Sequence[Tensor]) -> Sequence[Tensor]:
        of_input = torch.cat([rows[:4] for rows in found[1].split(_CHECKED_TOKENS)])
        return found[0], of_input, found[2][checked_classes()]

    def plain(x: Tensor, weight: Tensor) -> Tensor:
        return functional.cross_entropy(functional.linear(x, weight).float(), target())

    def unfused(x: Tensor, weight: Tensor) -> Tensor:
        return hipgrad.cross_entropy(functional.linear(x, weight), target(), dtype=torch.float32)

    peers: dict[str, Function] = {"aten": plain, "compile": plain, "unfused": unfused}
    if find_spec("liger_kernel"):
        liger = import_module("liger_kernel.ops.fused_linear_cross_entropy")
        peers["liger"] = lambda x, w: liger.LigerFusedLinearCrossEntropyFunction.apply(
            x, w, target()
        )[0]
    if find_spec("cut_cross_entropy"):
        cut = import_module("cut_cross_entropy").linear_cross_entropy
        # By default it drops small gradients.
        peers["cut"] = lambda x, w: cut(x, w, target(), filter_eps=None)
    flops, size = 2 * tokens * width * classes, (tokens + classes) * width * dtype.itemsize
    on_matrix_cores = flops * (6 if dtype == torch.float32 else 1)
    return Workload(
        f"linear_cross_entropy {tokens}, {width}, {classes} {type_name(dtype)}",
        inputs,
        lambda x, weight: hipgrad.linear_cross_entropy(x, weight, target()),
        peers,
        Work(size, instructions=flops / 2, matrix_flops=on_matrix_cores),
        Work(2 * size, instructions=flops, matrix_flops=2 * on_matrix_cores),
        reference,
        sample=sample,
        element_slack=3 if dtype.itemsize == 2 else 1,
    )


def _draw(draws: Draws) -> Workload | None:
    tokens, classes = draws.size(64, 2**16), draws.size(100, 2**18)
    width = 8 * draws.size(4, 512)
    dtype = draws.dtype()
    work = tokens * width * classes * (6 if dtype == torch.float32 else 1)
    return (
        _row(tokens, width, classes, dtype)
        if 2**33 <= work <= 2**39 and tokens * classes <= 2**29
        else None
    )


_HEADS = [
    (16384, 768, 50257),
    (8192, 2048, 128256),
    (8192, 896, 151936),
    (8192, 2304, 256000),
    (16384, 4096, 32000),
]

FAMILY = Family(
    [_row(*head) for head in _HEADS],
    calls={},
    random={"linear_cross_entropy": _draw},
    # With ten times the tokens, the memory beside the gradients must not grow.
    sweep=[replace(_row(10 * n, m, classes), peers={}) for n, m, classes in _HEADS],
)

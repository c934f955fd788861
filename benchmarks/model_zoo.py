"""Unedited models from transformers and timm, with random weights, and a padded batch for each."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import timm
import torch
import transformers
from torch import Tensor, nn

_Made = tuple[nn.Module, Callable[[Any], Tensor]]


@dataclass(frozen=True)
class Model:
    """`make(rows, length)` runs with the GPU as the default device.

    It gives the module, and a function from the module to its loss.
    """

    make: Callable[[int, int], _Made]
    rows: int
    length: int = 0  # of a row of tokens
    autocast: bool = True
    trains: bool = True
    kind: Literal["half", "float32", "host-bound", "deferred"] = "half"


def _built(head: str, kind: str, attention: str | None = None, **sizes: Any) -> Any:
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(
        config, attn_implementation=attention
    )


def _real(rows: int, length: int) -> Tensor:
    """Which places of a batch are not padding. Its rows are from half full to full."""
    return torch.arange(length) < torch.linspace(length, length // 2, rows)[:, None]


def _language(kind: str, rows: int, length: int, head: str = "CausalLM", **options: Any) -> _Made:
    module, real = _built(head, kind, **options), _real(rows, length)
    tokens = torch.randint(module.config.vocab_size, real.shape) * real
    labelled = _real(rows, length // 4) if head == "Seq2SeqLM" else real
    labels = tokens[:, : labelled.shape[1]].where(labelled, -100)
    batch = {"input_ids": tokens, "attention_mask": real.long(), "labels": labels}
    return module, lambda module: module(**batch).loss


def _llama(rows: int, length: int) -> _Made:
    module, loss = _language(
        "llama",
        rows,
        length,
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return module.bfloat16(), loss


def _classifier(name: str, rows: int, _: int) -> _Made:
    images, labels = torch.randn(rows, 3, 224, 224), torch.randint(1000, (rows,))
    labels[rows - 1 - rows // 8 :] = -100  # as in the padded last batch of an epoch

    def loss(module: nn.Module) -> Tensor:
        return nn.functional.cross_entropy(module(images.to(next(module.parameters()))), labels)

    return timm.create_model(name), loss


def _segformer(rows: int, _: int) -> _Made:
    module = _built("SemanticSegmentation", "segformer", num_labels=150)
    real = _real(rows, 512)[:, None]
    images = torch.randn(rows, 3, 512, 512) * real[:, None]
    labels = torch.randint(150, (rows, 512, 512)).where(real, 255)
    return module, lambda module: module(images.to(module.dtype), labels=labels).loss


def _generation(rows: int, length: int) -> _Made:
    """Its "loss" is the mean of 16 new tokens."""
    prompt = torch.randint(50257, (rows, length))
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    module = _built("CausalLM", "gpt2").bfloat16().eval()
    return module, lambda module: module.generate(prompt, **options).double().mean()


_BLOOM: dict[str, Any] = {"vocab_size": 250880, "hidden_size": 1024, "n_layer": 24, "n_head": 16}
_T5: dict[str, Any] = {
    "d_model": 768,
    "d_ff": 3072,
    "num_layers": 12,
    "num_heads": 12,
    "decoder_start_token_id": 0,
}
MODELS = {
    "GPT-2": Model(partial(_language, "gpt2"), 16, 1024),
    "GPT-2, eager attention": Model(partial(_language, "gpt2", attention="eager"), 8, 1024),
    "Llama 3.2 1B, bfloat16": Model(_llama, 4, 2048, autocast=False),
    "Bloom 560M": Model(partial(_language, "bloom", **_BLOOM), 4, 1024),
    "T5 base": Model(partial(_language, "t5", head="Seq2SeqLM", **_T5), 32, 512),
    "Swin-T": Model(partial(_classifier, "swin_tiny_patch4_window7_224"), 128),
    "SegFormer B0": Model(_segformer, 16),
    "ViT-B": Model(partial(_classifier, "vit_base_patch16_224"), 128),
    "GPT-2, float32": Model(partial(_language, "gpt2"), 8, 1024, autocast=False, kind="float32"),
    "ViT-B, float32": Model(
        partial(_classifier, "vit_base_patch16_224"), 64, autocast=False, kind="float32"
    ),
    "BERT, bound by launches": Model(
        partial(_language, "bert", head="MaskedLM", attention="eager"), 8, 128, kind="host-bound"
    ),
    "GPT-2, generation": Model(_generation, 1, 32, autocast=False, trains=False, kind="host-bound"),
}
# These also defer their logits while they are under enable().
MODELS |= {
    f"{name}, deferred logits": replace(MODELS[name], kind="deferred")
    for name in ("GPT-2", "Llama 3.2 1B, bfloat16", "Bloom 560M")
}

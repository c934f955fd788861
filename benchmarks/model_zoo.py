"""Unedited models from transformers and timm, with random weights, and a batch for each."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import timm
import torch
import transformers
from torch import Tensor, nn


@dataclass(frozen=True)
class Model:
    """`make` runs with the GPU as the default device, and gives the module and its loss."""

    make: Callable[[], tuple[nn.Module, Callable[[], Tensor]]]
    autocast: bool = True
    trains: bool = True
    in_mean: bool = True


_Made = tuple[nn.Module, Callable[[], Tensor]]


def _built(head: str, kind: str, attention: str | None = None, **sizes: Any) -> Any:
    config = transformers.AutoConfig.for_model(kind, **sizes)
    return getattr(transformers, f"AutoModelFor{head}").from_config(
        config, attn_implementation=attention
    )


def _language(kind: str, batch: tuple[int, int], head: str = "CausalLM", **options: Any) -> _Made:
    model = _built(head, kind, **options)
    tokens = torch.randint(model.config.vocab_size, batch)
    labels = tokens[:, :128].contiguous() if head == "Seq2SeqLM" else tokens
    return model, lambda: model(input_ids=tokens, labels=labels).loss


def _llama() -> _Made:
    model, loss = _language(
        "llama",
        (4, 2048),
        vocab_size=128256,
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=16,
        num_attention_heads=32,
        num_key_value_heads=8,
        tie_word_embeddings=True,
    )
    return model.bfloat16(), loss


def _classifier(name: str) -> _Made:
    model = timm.create_model(name)
    images, labels = torch.randn(128, 3, 224, 224), torch.randint(1000, (128,))
    return model, lambda: nn.functional.cross_entropy(model(images), labels)


def _segformer() -> _Made:
    model = _built("SemanticSegmentation", "segformer", num_labels=150)
    images, labels = torch.randn(16, 3, 512, 512), torch.randint(150, (16, 512, 512))
    return model, lambda: model(pixel_values=images, labels=labels).loss


def _generation() -> _Made:
    """Its "loss" is the mean of 16 new tokens."""
    model, prompt = _built("CausalLM", "gpt2").bfloat16().eval(), torch.randint(50257, (1, 32))
    options = {"min_new_tokens": 16, "max_new_tokens": 16, "do_sample": False, "pad_token_id": 0}
    return model, lambda: model.generate(prompt, **options).double().mean()


_BLOOM = {"vocab_size": 250880, "hidden_size": 1024, "n_layer": 24, "n_head": 16}
_T5 = {"d_model": 768, "d_ff": 3072, "num_layers": 12, "num_heads": 12, "decoder_start_token_id": 0}
MODELS = {
    "GPT-2": Model(partial(_language, "gpt2", (16, 1024))),
    "GPT-2, eager attention": Model(partial(_language, "gpt2", (8, 1024), attention="eager")),
    "Llama 3.2 1B, bfloat16": Model(_llama, autocast=False),
    "Bloom 560M": Model(lambda: _language("bloom", (4, 1024), "CausalLM", **_BLOOM)),
    "T5 base": Model(lambda: _language("t5", (32, 512), "Seq2SeqLM", **_T5)),
    "Swin-T": Model(partial(_classifier, "swin_tiny_patch4_window7_224")),
    "SegFormer B0": Model(_segformer),
    "ViT-B": Model(partial(_classifier, "vit_base_patch16_224")),
    "BERT, bound by launches": Model(
        partial(_language, "bert", (8, 128), "MaskedLM", attention="eager"), in_mean=False
    ),
    "GPT-2, generation": Model(_generation, autocast=False, trains=False, in_mean=False),
}

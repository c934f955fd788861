"""Real architectures on padded and masked batches: every gradient beside plain torch's.

Small ones run wherever the kernels do, and the benchmark's run at full size on a GPU.
"""

import contextlib
import copy
from functools import partial
from importlib import import_module
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import hipgrad
from hipgrad._report import reset_counts
from support import DEVICE, ON_GPU, error_of, routing

pytestmark = pytest.mark.kernels
WIDTH, WORDS = (128, 5003) if ON_GPU else (16, 83)
LENGTHS = [33, 20, 3] if ON_GPU else [7, 3]
ENCODER = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}


def built(head, kind, attention="eager", **sizes):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **sizes)
    maker = getattr(transformers, f"AutoModelFor{head}")
    return maker.from_config(config, attn_implementation=attention)


def language(head, kind, left=False, **sizes):
    model = built(
        head, kind, vocab_size=WORDS, pad_token_id=0, bos_token_id=1, eos_token_id=2, **sizes
    )
    real = torch.arange(max(LENGTHS)) < torch.tensor(LENGTHS)[:, None]
    real = real.flip(1) if left else real
    tokens = torch.randint(3, WORDS, real.shape) * real
    # Only some words of a masked language model have a label.
    labelled = real & (tokens % 2 == 0) if head == "MaskedLM" else real
    batch = {"attention_mask": real.long(), "labels": tokens.where(labelled, -100)}
    return model, lambda model: model(input_ids=tokens, **batch).loss


def segformer():
    sizes = {"depths": [1, 1], "sr_ratios": [2, 1], "patch_sizes": [7, 3], "strides": [4, 2]}
    model = built(
        "SemanticSegmentation",
        "segformer",
        num_labels=40,
        num_encoder_blocks=2,
        hidden_sizes=[8, WIDTH],
        num_attention_heads=[1, 2],
        mlp_ratios=[2, 2],
        decoder_hidden_size=WIDTH,
        **sizes,
    )
    images, labels = torch.randn(2, 3, 16, 16), torch.randint(40, (2, 16, 16))
    labels[0, 9:] = 255
    return model, lambda model: model(images.to(model.dtype), labels=labels).loss


def classifier(name, **sizes):
    model = pytest.importorskip("timm").create_model(name, img_size=32, num_classes=50, **sizes)
    images, labels = torch.randn(3, 3, 32, 32), torch.tensor([7, -100, 49])

    def loss(model):
        logits = model(images.to(next(model.parameters())))
        return F.cross_entropy(logits, labels, label_smoothing=0.1)

    return model, loss


ATTENTION = {"softmax", "bmm"}
BART = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in {"layers": 1, "attention_heads": 2, "ffn_dim": WIDTH}.items()
}
T5 = {"d_model": WIDTH, "d_kv": 8, "d_ff": WIDTH, "num_layers": 1, "num_heads": 2}
# For each: how it is made, and the routes that it must take beside those that all take.
MODELS = {
    "bert": (
        partial(language, "MaskedLM", "bert", intermediate_size=WIDTH, **ENCODER),
        {*ATTENTION, "addmm"},
    ),
    "bart": (partial(language, "Seq2SeqLM", "bart", d_model=WIDTH, **BART), {*ATTENTION, "addmm"}),
    "gpt2": (partial(language, "CausalLM", "gpt2", **ENCODER), {*ATTENTION, "addmm", "mul"}),
    "llama": (
        partial(
            language,
            "CausalLM",
            "llama",
            True,
            attention="sdpa",
            intermediate_size=WIDTH,
            num_key_value_heads=1,
            **ENCODER,
        ),
        {"mul"},
    ),
    "bloom": (partial(language, "CausalLM", "bloom", **ENCODER), {*ATTENTION, "baddbmm"}),
    "t5": (
        partial(language, "Seq2SeqLM", "t5", decoder_start_token_id=0, **T5),
        {*ATTENTION, "mul"},
    ),
    "segformer": (segformer, {*ATTENTION, "addmm"}),
    "swin": (
        partial(
            classifier,
            "swin_tiny_patch4_window7_224",
            embed_dim=WIDTH // 2,
            depths=(2, 1),
            num_heads=(1, 2),
            window_size=4,
        ),
        {*ATTENTION, "addmm"},
    ),
    "vit": (
        partial(classifier, "vit_base_patch16_224", embed_dim=WIDTH, depth=1, num_heads=2),
        {"addmm"},
    ),
}


def gradients(model, loss_of, autocast=False):
    with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast):
        loss = loss_of(model)
    names, parameters = zip(*model.named_parameters(), strict=True)
    found = torch.autograd.grad(loss, parameters, allow_unused=True)
    return dict(zip(("loss", *names), (loss.detach(), *found), strict=True))


def check(model, loss_of, routes, defers=False):
    model.float().eval()  # Dropout would draw other masks for float64.
    exact = gradients(copy.deepcopy(model).double(), loss_of)
    torch.cuda.empty_cache()
    largest = max(x.norm().item() for key, x in exact.items() if x is not None and key != "loss")
    for autocast, rounding in [(False, 1e-6), (True, 4e-3)]:
        plain = gradients(model, loss_of, autocast)
        loss = "defer_logits" if defers else "cross_entropy"
        with (
            routing(loss, "mm", "add", "sum", "copy_", *routes),
            hipgrad.defer_logits(model.lm_head) if defers else contextlib.nullcontext(),
        ):
            routed = gradients(model, loss_of, autocast)
        assert False not in deferrals()
        for key, reference in exact.items():
            assert (routed[key] is None) == (reference is None), key
            if reference is None:
                continue
            assert routed[key].dtype == plain[key].dtype, key
            # A gradient that is zero in exact arithmetic holds only rounding errors.
            size = reference.norm().item() + largest / 100
            allowed = 3 * error_of(plain[key], reference) + rounding * size
            assert error_of(routed[key], reference) <= allowed, (key, autocast)


@pytest.mark.parametrize("name", MODELS)
def test_small_model(name):
    make, routes = MODELS[name]
    with torch.device(DEVICE):
        made = make()
    check(*made, routes)


DEFERRING = {
    **{name: MODELS[name][0] for name in ("gpt2", "llama", "bloom", "t5")},
    "gemma2": partial(
        language,
        "CausalLM",
        "gemma2",
        intermediate_size=WIDTH,
        num_key_value_heads=1,
        head_dim=8,
        final_logit_softcapping=0.5,
        **ENCODER,
    ),
}


def deferrals():
    return {row.routed for row in hipgrad.routing_report().rows if row.function == "defer_logits"}


@pytest.mark.parametrize("name", DEFERRING)
def test_deferred_logits(name):
    with torch.device(DEVICE):
        model, loss_of = DEFERRING[name]()
    check(model, loss_of, (), defers=True)


def test_deferred_logits_in_generation_and_under_the_trainer_with_lora(tmp_path):
    transformers, peft = (pytest.importorskip(name) for name in ("transformers", "peft"))
    tokens = torch.randint(3, WORDS, (4, 6))
    rows = [{"input_ids": row, "labels": row.where(row % 3 > 0, -100)} for row in tokens]

    def trained(defers):
        torch.manual_seed(0)
        model = MODELS["llama"][0]()[0]
        if defers:
            hipgrad.defer_logits(model.lm_head)
        model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM"))
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            gradient_checkpointing=True,
            max_steps=2,
            optim="sgd",
            learning_rate=1.0,
            save_strategy="no",
            use_cpu=not ON_GPU,
        )
        trainer = transformers.Trainer(model, arguments, train_dataset=rows)
        reset_counts()
        trainer.train()
        assert deferrals() == ({True} if defers else set())
        generated = model.generate(tokens[:1].to(DEVICE), max_new_tokens=3, do_sample=False)
        return model.state_dict(), trainer.predict(rows).predictions, generated

    torch.testing.assert_close(trained(True), trained(False))


@pytest.mark.large(40)
@pytest.mark.parametrize("place", [*range(8), 10, 12, 13, 14])
def test_full_size_model(place, monkeypatch):
    for package in ("timm", "transformers"):
        pytest.importorskip(package)
    monkeypatch.syspath_prepend(Path(__file__).parent.parent / "benchmarks")
    model = list(import_module("model_zoo").MODELS.values())[place]
    with torch.device(DEVICE):
        made = model.make(2, model.length // 4)
    check(*made, (), defers=model.kind == "deferred")

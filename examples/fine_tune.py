"""Fine-tunes an unedited distilgpt2 on Python's own documentation, plain and with hipgrad.

The last way adds `defer_logits` to `enable()`, so that the logits are never stored.
"""

from collections.abc import Callable, Iterable
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch import Tensor

import comparison
import hipgrad

MODEL = "distilbert/distilgpt2"


def main() -> None:
    """Trains."""
    parser = comparison.parser(__doc__)
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    options = parser.parse_args()
    batch, length, steps = (1, 16, 3) if options.small else (16, 1024, 30)
    text = "\n".join(topics.values())
    if options.random_weights:
        tokens = torch.tensor(list(text.encode()))
    else:
        tokenizer: Any = transformers.AutoTokenizer.from_pretrained(MODEL)
        tokens = torch.tensor(tokenizer(text, verbose=False).input_ids)
    windows = tokens.to(options.device).unfold(0, length, 1)

    def model(defers: bool) -> tuple[Iterable[Tensor], Callable[[], Tensor]]:
        maker: Any = transformers.AutoModelForCausalLM
        if options.random_weights:
            small = {
                "n_layer": 1,
                "n_embd": 24,
                "vocab_size": 256,
                "bos_token_id": 0,
                "eos_token_id": 0,
            }
            sizes = small if options.small else {"n_layer": 6}
            network = maker.from_config(transformers.AutoConfig.for_model("gpt2", **sizes))
        else:
            network = maker.from_pretrained(MODEL)
        network.to(options.device).train()
        if defers:
            hipgrad.defer_logits(network.lm_head)
        # A small run repeats one batch, so that its few steps lower the loss.
        starts = 1 if options.small else len(windows)

        def loss() -> Tensor:
            chosen = windows[torch.randint(starts, (batch,))]
            with torch.autocast(chosen.device.type, torch.bfloat16, enabled=chosen.is_cuda):
                return network(chosen, labels=chosen).loss

        return network.parameters(), loss

    rate = 1e-3 if options.random_weights else 5e-5
    comparison.compare(
        model, steps, rate, options.device, [*comparison.WAYS[:2], "hipgrad, enabled"]
    )


if __name__ == "__main__":
    main()

"""Sampling and training on one group of a random model of a tuned family, on a CPU: syncline against transformers.

python benchmarks/families.py [FAMILY ...] [--prompt 512] [--samples 8] [--length 64] [--repeats 3]

The models have four layers, and about the widths of a small real one. Training is forward, backward, clipping and
fused AdamW, on syncline's samples. The sides take turns, so a busy machine slows them alike.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import transformers
from measure import save_with_tokenizer
from moe import RATE, stock_step

from syncline import Runtime, Sample
from syncline.sampling import Request, generate

SIZES = {
    "vocab_size": 4096,
    "hidden_size": 1024,
    "intermediate_size": 3584,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "eos_token_id": None,
}
EXPERTS = {"num_local_experts": 16, "num_experts_per_tok": 4}
FAMILIES: dict[str, dict[str, object]] = {
    "qwen3_5_text": {"linear_num_value_heads": 16},
    "lfm2": {"full_attn_idxs": [2], "block_auto_adjust_ff_dim": False},
    "gemma4_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 4096,
    },
    "gpt_oss": {**EXPERTS, "intermediate_size": 512, "num_attention_heads": 16},
    "deepseek_v3": {
        **EXPERTS,
        "moe_intermediate_size": 512,
        "first_k_dense_replace": 1,
        "num_key_value_heads": 8,
        "q_lora_rank": 384,
    },
}


def median_seconds(sides: list[Callable[[], object]], repeats: int) -> list[float]:
    """After a warm-up."""
    times: list[list[float]] = [[] for _ in sides]
    for _ in range(repeats + 1):
        for side, seconds in zip(sides, times, strict=True):
            started = time.perf_counter()
            side()
            seconds.append(time.perf_counter() - started)
    return [statistics.median(seconds[1:]) for seconds in times]


def compare(folder: str, options: argparse.Namespace) -> list[float]:
    """Seconds for sampling and for training, ours before transformers' in each pair."""
    prompt = torch.randint(3, 4096, (options.prompt,)).tolist()
    requests = [Request(prompt, options.length, key) for key in range(options.samples)]
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    settings = {"max_new_tokens": options.length, "num_return_sequences": options.samples, "top_k": 0}
    budget = options.prompt + options.samples * options.length
    with Runtime({"model": folder, "device": "cpu", "trainer": {"micro_batch_tokens": budget}}) as runtime:
        runtime.sync(0)
        answers = [each.token_ids.tolist() for each in generate(runtime, requests)]
        samples = [Sample(prompt_ids=prompt, completion_ids=each) for each in answers]

        def step() -> None:
            runtime.forward_backward(samples, lambda logprobs, _: -logprobs)
            runtime.optim_step(learning_rate=RATE)

        theirs = stock_step(folder, torch.tensor([prompt + each for each in answers]), len(prompt), None)
        sides = [
            lambda: generate(runtime, requests),
            lambda: model.generate(torch.tensor([prompt]), do_sample=True, **settings),
        ]
        return median_seconds(sides, options.repeats) + median_seconds([step, theirs], options.repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("families", nargs="*", default=list(FAMILIES))
    for name, default in (("prompt", 512), ("samples", 8), ("length", 64), ("repeats", 3)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    print(f"{'seconds':<16}{'sampling':>14}{'transformers':>14}{'training':>14}{'transformers':>14}")
    for family in options.families:
        torch.manual_seed(0)
        config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
        with tempfile.TemporaryDirectory() as folder:
            save_with_tokenizer(transformers.AutoModelForCausalLM.from_config(config), folder)
            print(
                f"{family:<16}" + "".join(f"{each:>14.2f}" for each in compare(folder, options)), flush=True
            )


if __name__ == "__main__":
    main()

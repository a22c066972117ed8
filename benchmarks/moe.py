"""A training step of a random Qwen3-MoE on one CPU rank, in float32: syncline against stock transformers.

python benchmarks/moe.py [--sequences 4] [--length 256] [--prompt 0] [--repeats 9]

A step is forward, backward, clipping and fused AdamW. The sequences are of one length and share no prefix, so
both sides do the same products. With --prompt, they are one group that shares that many tokens, as in RL.
The sides take turns, so a busy machine slows them alike.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

import torch
import transformers
from measure import save_with_tokenizer

from syncline import Runtime, Sample

RATE = 1e-5
SIZES = {
    "vocab_size": 4096,  # small, so that the time goes to the experts and not to the head
    "hidden_size": 512,
    "num_hidden_layers": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "num_experts": 32,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 192,
}
Step = Callable[[], float]  # gives the loss


def stock_step(folder: str, tokens: torch.Tensor, prompt: int, experts: str | None) -> Step:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation=experts
    ).train()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0, fused=True)

    def step() -> float:
        logits = model(tokens[:, :-1], use_cache=False, logits_to_keep=tokens.shape[1] - prompt).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, prompt:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


def syncline_step(folder: str, tokens: torch.Tensor, prompt: int) -> Step:
    runtime = Runtime({"model": folder, "device": "cpu", "trainer": {"micro_batch_tokens": tokens.numel()}})
    samples = [Sample(prompt_ids=row[:prompt], completion_ids=row[prompt:]) for row in tokens.tolist()]

    def step() -> float:
        runtime.forward_backward(samples, lambda logprobs, _: -logprobs)
        return runtime.optim_step(learning_rate=RATE)["loss"]

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name, default in (("sequences", 4), ("length", 256), ("prompt", 0), ("repeats", 9)):
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    torch.manual_seed(0)
    tokens = torch.randint(SIZES["vocab_size"], (options.sequences, options.length + 1))
    tokens[:, 0] = torch.arange(options.sequences)
    tokens[:, : options.prompt] = tokens[0, : options.prompt].clone()
    prompt = max(1, options.prompt)
    with tempfile.TemporaryDirectory() as folder:
        config = transformers.AutoConfig.for_model("qwen3_moe", **SIZES)
        save_with_tokenizer(transformers.AutoModelForCausalLM.from_config(config), folder)
        steps = {"syncline": syncline_step(folder, tokens, prompt)}
        steps |= {
            f"transformers, {name}": stock_step(folder, tokens, prompt, name)
            for name in ("grouped_mm", "eager")
        }
        losses = {name: step() for name, step in steps.items()}  # a warm-up
        times: dict[str, list[float]] = {name: [] for name in steps}
        for _ in range(options.repeats):
            for name, step in steps.items():
                started = time.perf_counter()
                losses[name] = step()
                times[name].append(time.perf_counter() - started)
    print(f"{tokens[:, 1:].numel()} tokens, {torch.get_num_threads()} threads")
    print(f"{'':<26}{'median s':>10}{'least s':>10}{'last loss':>12}")
    for name, seconds in times.items():
        print(f"{name:<26}{statistics.median(seconds):>10.3f}{min(seconds):>10.3f}{losses[name]:>12.5f}")
    ours, *theirs = map(statistics.median, times.values())
    print(f"syncline is {min(theirs) / ours:.2f} times as fast as the faster of stock's two (target: 1.00)")


if __name__ == "__main__":
    main()

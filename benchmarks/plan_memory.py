"""Each CPU rank's peak memory in a real run, beside what `syncline plan --json` predicts for it.

python benchmarks/plan_memory.py [--layouts NAME ...]

The measure is the kernel's high-water mark of the rank's resident memory over two steps, less that of the same rank
with a model and samples of next to no size: Python, torch and their code. It exits 1 if a peak is off by over 15%.
Needs Linux.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from measure import peak_bytes, save_with_tokenizer

TOLERANCE = 0.15
SIZES = {"hidden_size": 384, "intermediate_size": 1024, "num_hidden_layers": 10, "vocab_size": 24000}
NO_SIZE = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 64}
EXPERTS = {"num_experts": 8, "num_experts_per_tok": 2}
SFT = "algorithm.name=sft batch_size=4 data.max_length=1024"
LONG = "algorithm.name=sft batch_size=1 data.max_length=4096"
GRPO = "batch_size=1 algorithm.num_generations=4 data.max_length=1088 rollout.max_completion_length=64"
EACH_ALONE = "trainer.micro_batch_tokens=1024"
LAYOUTS = {
    "one rank": f"{SFT} {EACH_ALONE}",
    "recomputed": f"{LONG} trainer.micro_batch_tokens=1024",
    "dp2": f"{SFT} {EACH_ALONE} trainer.dp=2",
    "dp2 stage 3": f"{SFT} {EACH_ALONE} trainer.dp=2 trainer.sharding.stage=3",
    "tp2": f"{SFT} {EACH_ALONE} trainer.tp=2",
    "pp2": f"{SFT} {EACH_ALONE} trainer.pp=2",
    "cp2": f"{LONG} trainer.cp=2",
    "ep2": f"{SFT} {EACH_ALONE} trainer.dp=2 trainer.ep=2",
    "lora": f"{SFT} {EACH_ALONE} lora={{}}",
    "grpo tp2": f"{GRPO} trainer.micro_batch_tokens=128 algorithm.beta=0.1 trainer.tp=2 rollout.tp=2",
}
SHORT = ["data.max_length=8"]


def own_peak(worker: object) -> int:
    return peak_bytes(os.getpid())


def run(config_file: str, overrides: list[str]) -> list[int]:
    """Each rank's peak, after two steps on samples of full length."""
    import syncline
    from syncline.config.load import load_config

    config, draw = load_config(config_file, overrides), random.Random(0)
    length, is_online = config.data.max_length, config.algorithm.is_online
    answer = (
        min(config.rollout.max_completion_length, length // 2)
        if is_online
        else length - min(256, length // 2)
    )
    with syncline.Runtime(config) as runtime:
        ids = range(runtime.inputs.spec.config.vocab_size)
        for _ in range(2):
            prompts = [draw.choices(ids, k=length - answer) for _ in range(config.batch_size)]
            if is_online:
                texts = [" ".join("a" * len(prompt)) for prompt in prompts]
                groups = runtime.sample(texts, n=config.algorithm.num_generations)
                samples = [sample for group in groups for sample in group]
                runtime.forward(samples, model="reference")
            else:
                samples = [
                    syncline.Sample(prompt_ids=p, completion_ids=draw.choices(ids, k=answer)) for p in prompts
                ]
            runtime.forward_backward(samples, lambda logprobs, sample: -logprobs)
            runtime.optim_step()
        return runtime.workers.trainers.call(own_peak)


def save_model(folder: Path, sizes: dict[str, int], has_experts: bool) -> None:
    import tokenizers
    import transformers

    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": sizes["hidden_size"] // 8}
    experts = EXPERTS | {"moe_intermediate_size": sizes["intermediate_size"] // 4} if has_experts else {}
    config = transformers.AutoConfig.for_model(
        "qwen3_moe" if has_experts else "qwen3", **sizes, **heads, **experts
    )
    save_with_tokenizer(transformers.AutoModelForCausalLM.from_config(config), str(folder))
    words = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    words.save(str(folder / "tokenizer.json"))


def last_line(*arguments: object) -> Any:
    ended = subprocess.run(
        [sys.executable, *map(str, arguments)], capture_output=True, text=True, check=False
    )
    if ended.returncode:
        sys.exit(ended.stderr)
    return json.loads(ended.stdout.splitlines()[-1])


def compare(folder: Path, name: str) -> bool:
    has_experts, keys, config = "trainer.ep" in LAYOUTS[name], LAYOUTS[name].split(), folder / "config.yaml"
    model, nothing = (folder / f"{kind}-{has_experts}" for kind in ("model", "nothing"))
    if not model.exists():
        save_model(model, SIZES, has_experts)
        save_model(nothing, NO_SIZE, has_experts)
    config.write_text(json.dumps({"model": str(model), "device": "cpu"}))
    planned = last_line("-m", "syncline", "plan", config, "--json", *keys)["ranks"]
    peaks = last_line(__file__, "--run", config, *keys)
    idle = last_line(__file__, "--run", config, *keys, *SHORT, f"model={nothing}")
    errors = []
    for rank, (plan, peak, base) in enumerate(zip(planned, peaks, idle, strict=True)):
        errors.append(plan["peak"] / (peak - base) - 1)
        print(
            f"{name:<14}{rank:>5}{plan['peak'] / 2**20:>13.0f}{(peak - base) / 2**20:>14.0f}{errors[-1]:>+8.1%}"
        )
    return max(map(abs, errors)) <= TOLERANCE


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    parser.add_argument("--run", nargs="+", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        print(json.dumps(run(options.run[0], options.run[1:])))
        return
    print(f"{'':<14}{'rank':>5}{'planned MiB':>13}{'measured MiB':>14}{'error':>8}")
    with tempfile.TemporaryDirectory() as folder:
        met = [compare(Path(folder), name) for name in options.layouts]
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()

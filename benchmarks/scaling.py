"""A step's time and memory as the batch grows tenfold and as completions grow long, on a tiny model.

    python benchmarks/scaling.py [--rows 8] [--long 4096]

Each case is a run in its own process. Its memory is the peak less what the imports took. Needs Linux.
Targets: neither grows faster than the tokens do, and the long completions fit in 1 GiB.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
from pathlib import Path

import psutil
from measure import ROOT, peak_bytes, run_measured

sys.path.insert(0, str(ROOT))
from tests import tiny

GENERATIONS = 4
LONG_LIMIT_BYTES = 2**30


def save_endless_model(folder: Path) -> None:
    """With no end token, nor one that closes a turn, every completion has the full length."""
    tiny.save_model(folder, "llama", eos_token_id=None)
    (folder / "generation_config.json").unlink()
    (folder / "chat_template.jinja").write_text("{% for each in messages %}{{ each.content }}\n{% endfor %}")
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"eos_token": None}))


def run_one(model: str, rows: int, new_tokens: int, steps: int) -> dict[str, float]:
    from syncline.config.load import load_config
    from syncline.recipes import commands
    from syncline.runtime.inputs import read_model

    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "model": model,
            "output_dir": folder,
            "device": "cpu",
            "max_steps": steps,
            "batch_size": rows,
            "data": {"train": str(ROOT / "examples/records/train.jsonl")},
            "rewards": [f"{tiny.REWARDS}:letters"],
            "algorithm": {"num_generations": GENERATIONS},
            "rollout": {"max_completion_length": new_tokens},
            "log": {"samples_per_step": "all"},
        }
        config = load_config(settings)
        read_model(config)  # transformers imports lazily
        before = psutil.Process().memory_info().rss
        commands.train(config, config.rewards, None)
        peak = peak_bytes(os.getpid())
        samples = tiny.read_log(config, "samples")
        assert all(len(sample["completion_ids"]) == new_tokens for sample in samples)
        prompts = {sample["group"]: len(sample["prompt_ids"]) for sample in samples}
        return {
            "tokens": (sum(prompts.values()) + len(samples) * new_tokens) / steps,
            "step_s": statistics.median(line["step_time"] for line in tiny.read_log(config, "metrics")),
            "bytes": peak - before,
        }


def compare(model: Path, small: tuple[int, int], large: tuple[int, int], steps: int) -> dict[str, float]:
    """Each case is (rows, new tokens). Returns the large one's figures over the small one's, and its bytes."""
    results = []
    for rows, new_tokens in (small, large):
        result = run_measured([__file__, "--one", json.dumps([str(model), rows, new_tokens, steps])])
        print(
            f"{rows * GENERATIONS:>4} completions of {new_tokens:>5,}: {result['tokens']:8,.0f} tokens, "
            f"{result['step_s']:6.2f} s a step, {result['bytes'] / 2**20:6.0f} MiB",
            flush=True,
        )
        results.append(result)
    growth = {name: results[1][name] / results[0][name] for name in ("tokens", "step_s", "bytes")}
    print("{tokens:.1f}x the tokens: {step_s:.1f}x the time, {bytes:.1f}x the memory\n".format(**growth))
    return growth | {"large_bytes": results[1]["bytes"]}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, default=8, help="of the small batch")
    parser.add_argument("--long", type=int, default=4096, help="tokens of a long completion")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print("\n" + json.dumps(run_one(*options.one)))
        return
    with tempfile.TemporaryDirectory() as folder:
        save_endless_model(model := Path(folder))
        wide = compare(model, (options.rows, 32), (10 * options.rows, 32), steps=3)
        long = compare(model, (1, options.long // 4), (1, options.long), steps=1)
    targets = {
        "time at 10x the batch": wide["step_s"] <= wide["tokens"],
        "memory at 10x the batch": wide["bytes"] <= wide["tokens"],
        # Attention's work is quadratic in the length, so only the memory has a target here.
        "memory with long completions": long["bytes"] <= long["tokens"]
        and long["large_bytes"] <= LONG_LIMIT_BYTES,
    }
    for name, met in targets.items():
        print(f"{'met' if met else 'MISSED':<8}{name}")
    sys.exit(0 if all(targets.values()) else 1)


if __name__ == "__main__":
    main()

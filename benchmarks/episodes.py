"""How the sampling time of an episode grows with its turns, on SmolLM2 with a scripted environment.

    python benchmarks/episodes.py [--turns 12]

It uses only what the manual shows, so PYTHONPATH may name the `src` of another release.
Targets: four times the turns take at most 6 times as long, and the tokens computed are within 1.2 times the
episodes' own.
"""

import argparse
import contextlib
import io
import json
import random
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from measure import MODEL

import syncline

EPISODES = 2
TIME_TARGET, TOKEN_TARGET = 6, 1.2
QUESTION = "What is the number after {}? Answer with one short sentence."


class Quiz:
    """Asks a question a turn, whatever the answers are."""

    def reset(self, turns: int, **row: Any) -> None:
        self.left = turns

    def get_reply(self, text: str) -> str | None:
        self.left -= 1
        return QUESTION.format(random.randint(10, 99)) if self.left else None

    def get_reward(self) -> float:
        return 0.0


def measure(model: str, turns: int) -> tuple[float, int, int]:
    """The seconds of sampling, the tokens that the sampler computed, and the episodes' own."""
    passes = []

    def count(module: Any, arguments: Any) -> None:
        is_layer = type(module).__name__.endswith("DecoderLayer")
        if is_layer and module.self_attn.layer_idx == 0 and torch.is_inference_mode_enabled():
            passes.append(arguments[0].shape[:-1].numel())

    rows = [{"prompt": [{"role": "user", "content": QUESTION.format(7)}], "turns": turns}]
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.redirect_stdout(io.StringIO()),
        torch.nn.modules.module.register_module_forward_pre_hook(count),
    ):
        config = {
            "model": model,
            "output_dir": folder,
            "device": "cpu",
            "max_steps": 1,
            "batch_size": 1,
            "algorithm": {"num_generations": EPISODES},
            "data": {"max_length": 8000},
            # Any turn ends with its first sentence or line.
            "rollout": {"max_completion_length": 7000, "temperature": 0.3, "stop": [".", "\n"]},
        }
        metrics = syncline.train(config, [], rows, environment_factory=Quiz)
        samples = [json.loads(line) for line in Path(folder, "samples.jsonl").read_text().splitlines()]
    assert metrics["episodes/mean_turns"] == turns
    own = sum(len(each["prompt_ids"]) + len(each["completion_ids"]) for each in samples)
    return metrics["time/sample"], sum(passes), own


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--turns", type=int, default=12, help="of the shorter episodes")
    options = parser.parse_args()
    print(f"| Turns | Sampling | Tokens computed | The episodes' own |\n{'|---' * 4}|")
    results = []
    for turns in (options.turns, 4 * options.turns):
        results.append(result := measure(options.model, turns))
        print(f"| {turns} | {result[0]:.1f} s | {result[1]:,} | {result[2]:,} |", flush=True)
    growth, waste = results[1][0] / results[0][0], max(computed / own for _, computed, own in results)
    print(f"Time: {growth:.1f}x (target {TIME_TARGET}x). Tokens: {waste:.2f}x (target {TOKEN_TARGET}x).")
    return int(growth > TIME_TARGET or waste > TOKEN_TARGET)


if __name__ == "__main__":
    sys.exit(main())

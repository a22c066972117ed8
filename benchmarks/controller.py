"""The controller's CPU time for a step of GRPO, on a tiny model whose ranks are other processes.

    python benchmarks/controller.py [usual] [large] [distinct] [long]

It uses only what the manual shows, so PYTHONPATH may name the `src` of another release.
Target: `large` takes at most a third of the first release's time.
"""

import contextlib
import gc
import io
import sys
import tempfile
import time

import transformers
from measure import ROOT

import syncline

sys.path.append(str(ROOT))
from tests import tiny, tiny_rewards

# No row comes twice, as in a first epoch.
DISTINCT = [
    {**row, "prompt": [row["prompt"][0], {"role": "user", "content": f"{n}: {row['prompt'][1]['content']}"}]}
    for n in range(400)
    for row in tiny.ROWS
]
# Rows of 8 completions, the most tokens in one, the tokens that end one, steps, and the data.
CASES = {
    "usual": (8, 8, tiny.END_TOKENS, 100, tiny.ROWS),
    "large": (80, 8, tiny.END_TOKENS, 30, tiny.ROWS),
    "distinct": (80, 8, tiny.END_TOKENS, 30, DISTINCT),
    "long": (80, 256, [2], 8, DISTINCT),
}


class StepClock(io.StringIO):
    """Stands in for the terminal, and notes this process's CPU time, in all threads, at each step's line."""

    def __init__(self) -> None:
        super().__init__()
        self.times: list[float] = []

    def write(self, text: str) -> int:
        if text.startswith("step "):
            if not self.times:
                gc.collect()  # or a step would pay for what the imports left
            self.times.append(time.process_time())
        return len(text)


def measure(batch_size: int, length: int, end_tokens: list[int], steps: int, rows: list[dict]) -> str:
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(StepClock()) as clock:
        model = tiny.save_model(f"{folder}/model", "llama", num_hidden_layers=1)
        transformers.GenerationConfig(eos_token_id=end_tokens).save_pretrained(model)
        config = {
            "model": model,
            "output_dir": f"{folder}/run",
            "device": "cpu",
            "max_steps": steps,
            "batch_size": batch_size,
            "rollout": {"max_completion_length": length},
            "driver": {"mode": "async"},
            "checkpoint": {"every": 1000},
        }
        metrics = syncline.train(config, [tiny_rewards.letters], rows)
    # The first steps fill the buffer, and the last ones have nothing more to sample for.
    step_s = (clock.times[-4] - clock.times[1]) / (steps - 5)
    tokens = metrics["completions/mean_length"]
    return f"{1e3 * step_s:.1f} ms of CPU a step, at {8 * batch_size} completions of {tokens:.0f} tokens"


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        print(f"{name}: {measure(*CASES[name])}", flush=True)

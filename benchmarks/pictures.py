"""GRPO with pictures, in float32 on the CPU: syncline beside TRL, each in its own process.

python benchmarks/pictures.py [--steps N] [--towers frozen full]

The model is SmolVLM-256M-Instruct without tiles, on the rows of examples/pictures: 2 rows a step, with 8 samples of up
to 12 tokens each. No picture comes twice, and the reward gives nearly every sample an advantage, so that none is
skipped. TRL's tower is frozen or trained as ours is. The sides take turns on the same cores (see alternation.py).
Neither side's first step counts, as our check of the sampler has encoded one of its pictures before it.
"""

import argparse
import json
import runpy
import sys
import tempfile
from pathlib import Path
from typing import Any

from alternation import Entrant, alternate, join_at_first_forward
from grpo_sides import PHASES, Job, mean_times, run_syncline, time_trl, trl_config
from measure import ROOT
from PIL import Image

MODEL, PROCESSOR = "HuggingFaceTB/SmolVLM-256M-Instruct", {"do_image_splitting": False}
ROWS, TARGET = 2, 5


def spread(completions: list[Any], **_: Any) -> list[float]:
    """It goes by the place in the group, as short answers are often the same."""
    return [float(index % 8) for index in range(len(completions))]


def make_job(folder: Path, steps: int) -> Job:
    rows = runpy.run_path(str(ROOT / "examples/pictures/make_data.py"))["make_rows"](
        folder, "train", steps * ROWS
    )
    rows = [row | {"image": Image.open(folder / row["image"])} for row in rows[::4]]
    return Job(MODEL, rows, ROWS, 12, 1e-6, spread, steps)


def run_trl(job: Job, folder: str, tower: str) -> list[dict[str, float]]:
    import datasets
    import torch
    import transformers
    import trl

    model = transformers.AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    for part in (model.model.vision_model, model.model.connector):
        part.requires_grad_(tower == "full")
    config = trl_config(job, folder)
    config.model_init_kwargs = None
    trainer = trl.GRPOTrainer(
        model,
        job.reward,
        config,
        datasets.Dataset.from_list(job.rows),
        processing_class=transformers.AutoProcessor.from_pretrained(MODEL, padding_side="left", **PROCESSOR),
    )
    return time_trl(job, trainer)


def run_side(side: str, tower: str, steps: int) -> dict[str, float]:
    join_at_first_forward()
    with tempfile.TemporaryDirectory() as scratch:
        job, folder = make_job(Path(scratch), steps), f"{scratch}/run"
        model = {"path": MODEL, "processor": PROCESSOR, "tower": tower}
        times = run_trl(job, folder, tower) if side == "trl" else run_syncline(job, folder, model=model)
        return mean_times(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--towers", nargs="+", choices=["frozen", "full"], default=["frozen"])
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options, met = parser.parse_args(), []
    if options.one:
        print("\n" + json.dumps(run_side(*options.one, options.steps)))
        return
    for tower in options.towers:
        results = alternate(
            {
                side: Entrant([__file__, *sys.argv[1:], "--one", side, tower], expected)
                for side, expected in {"trl": TARGET, "syncline": 1}.items()
            }
        )
        print(f"\n{tower:<14}{'step s':>8}" + "".join(f"{phase:>8}" for phase in PHASES) + "  peak GiB")
        for side, result in results.items():
            times = "".join(f"{result[column]:8.2f}" for column in ("step", *PHASES))
            print(f"{side:<14}{times}{result['peak_bytes'] / 2**30:10.2f}")
        speed = results["trl"]["step"] / results["syncline"]["step"]
        print(f"Beside TRL: {speed:.2f}x the speed (target {TARGET}x)", flush=True)
        met.append(speed >= TARGET)
    sys.exit(0 if all(met) else 1)


if __name__ == "__main__":
    main()

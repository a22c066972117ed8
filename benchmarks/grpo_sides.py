"""One GRPO job, as TRL runs it and as syncline does. Each side returns the seconds of each step, by phase."""

import json
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

GENERATIONS = 8
PHASES = ("sample", "score", "update", "sync")
Times = dict[str, float]  # by phase, and "step" for their sum


@dataclass(frozen=True)
class Job:
    model: str
    rows: list[dict[str, Any]]
    batch_size: int
    new_tokens: int
    learning_rate: float
    reward: Callable[..., list[float]] | None
    steps: int
    trl_micro_batch: int = GENERATIONS  # in samples
    device: str = "cpu"
    dtype: str = "float32"  # of compute. Master weights are float32


def shared_trl_settings(job: Job, folder: str, generations: int) -> dict[str, Any]:
    """TRL samples for all of a step's micro-batches at once."""
    return {
        "output_dir": folder,
        "use_cpu": job.device == "cpu",
        "bf16": job.dtype == "bfloat16",
        "disable_dropout": True,  # as in syncline. With GPT-2's on, TRL would do more work
        "activation_checkpointing": False,
        "model_init_kwargs": {"dtype": "float32"},
        "per_device_train_batch_size": job.trl_micro_batch,
        "gradient_accumulation_steps": job.batch_size * generations // job.trl_micro_batch,
        "max_completion_length": job.new_tokens,
        "learning_rate": job.learning_rate,
        "lr_scheduler_type": "constant",
        "shuffle_dataset": False,
        "max_steps": job.steps,
        "save_strategy": "no",
        "report_to": [],
    }


def trl_config(job: Job, folder: str) -> Any:
    import trl

    return trl.GRPOConfig(**shared_trl_settings(job, folder, GENERATIONS), num_generations=GENERATIONS)


def run_trl(job: Job, folder: str) -> list[Times]:
    import datasets
    import trl

    rows = datasets.Dataset.from_list(job.rows)
    return time_trl(job, trl.GRPOTrainer(job.model, job.reward, trl_config(job, folder), rows))


def time_trl(job: Job, trainer: Any) -> list[Times]:
    import torch
    import transformers
    from torch.nn.attention import SDPBackend, sdpa_kernel

    steps: list[Times] = []

    def now() -> float:
        if job.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *args: Any, **kwargs: Any) -> None:
            steps.append(defaultdict(float, step=-now()))

        def on_step_end(self, *args: Any, **kwargs: Any) -> None:
            steps[-1]["step"] += now()

    def timed(phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            started = now()
            result = method(*args, **kwargs)
            steps[-1][phase] += now() - started
            return result

        return call

    trainer.add_callback(Clock())
    # cuDNN's attention builds a plan for each new length, and every decoded token makes one.
    without_cudnn = sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH])
    trainer._generate = timed("sample", without_cudnn(trainer._generate))
    if job.reward:
        trainer._calculate_rewards = timed("score", trainer._calculate_rewards)
    trainer.train()
    return [step | {"update": step["step"] - step["sample"] - step["score"], "sync": 0.0} for step in steps]


def run_syncline(job: Job, folder: str, **sections: Any) -> list[Times]:
    """Sets only keys that the first release has too, so that either can be the `syncline` that is imported."""
    import syncline

    config = {
        "model": job.model,
        "output_dir": folder,
        "device": job.device,
        "dtype": job.dtype,
        "max_steps": job.steps,
        "batch_size": job.batch_size,
        "data": {"shuffle": False},
        "algorithm": {"num_generations": GENERATIONS},
        "optimizer": {"learning_rate": job.learning_rate},
        "rollout": {"max_completion_length": job.new_tokens},
        "checkpoint": {
            "every": job.steps
        },  # by default a save would fall due while other sides have their turns
        "log": {"samples_per_step": "all"},
    }
    syncline.train(config | sections, rewards=[job.reward] if job.reward else [], dataset=job.rows)
    return [
        {phase: line[f"time/{phase}"] for phase in PHASES} | {"step": line["step_time"]}
        for line in read_lines(Path(folder, "metrics.jsonl"))
    ]


def read_lines(path: Path) -> list[dict[str, Any]]:
    return [json.loads(line) for line in path.read_text().splitlines()]


def mean_times(steps: list[Times]) -> Times:
    return {name: sum(step[name] for step in steps) / len(steps) for name in ("step", *PHASES)}

"""Prints a plan."""

from dataclasses import asdict
from typing import Any

from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.recipes.plan import (
    ASSUMED_ANSWER_TOKENS,
    ASSUMED_PROMPT_TOKENS,
    EXAMPLE_ROWS,
    Plan,
    plan_example,
)
from syncline.report.example import example_text, shortened
from syncline.shards.box import dtype_name
from syncline.trainer.sharding import sharding_stage

_ROWS = {
    "trainer_state": "trainer state (between steps)",
    "step_buffers": "gradients, gathered weights",
    "activations": "activations",
    "sampler_weights": "sampler weights",
    "peak": "peak, without KV cache",
    "sync_received": "received in a sync",
}
_OFFLINE_ROWS = {name: _ROWS[name] for name in ("trainer_state", "step_buffers", "activations")} | {
    "peak": "peak"
}


def as_json(plan: Plan) -> dict[str, Any]:
    return {
        "parameters": plan.parameters,
        "micro_batches": plan.micro_batches,
        "bubble": plan.schedule.bubble,
        "sync_bytes": sum(rank.sync_received for rank in plan.ranks),
        "kv_bytes_per_token": plan.kv_bytes_per_token,
        "state_bytes_per_sequence": plan.state_bytes_per_sequence,
        "other_models": [asdict(model) for model in plan.others],
        "ranks": [asdict(rank) | {"peak": rank.peak} for rank in plan.ranks],
    }


def as_text(plan: Plan) -> str:
    topology, trainer, sampler = plan.topology, plan.config.trainer, plan.topology.sampler
    device = f"{topology.device_type}, {dtype_name(topology.dtype)}"
    sharding = f", sharding stage {sharding_stage(trainer)}" if trainer.replicas > 1 else ""
    lines = [
        f"model     {plan.config.model.path}: {plan.parameters / 1e6:,.0f}M parameters, {device}",
        f"ranks     {len(plan.ranks)}"
        + (f", {sampler.layout.ranks} of them vLLM's" if sampler and sampler.is_vllm else ""),
        f"trainer   {topology.roles['policy'].layout}{sharding}",
        f"pipeline  {trainer.pipeline.schedule}, {plan.micro_batches} micro-batches, "
        f"bubble {plan.schedule.bubble:.1%}, peak slots {max(plan.schedule.peak_slots)}",
    ]
    if topology.spec.general:
        lines.insert(1, f"path      general: {topology.spec.general}")
    for other in plan.others:
        kind = "trained" if other.trains else "frozen"
        lines.append(f"{other.name:<9} {other.layout}, {other.parameters / 1e6:,.0f}M parameters, {kind}")
    if sampler:
        lines += [
            f"sampler   {sampler.layout}"
            + (", on the trainer's own weights" if sampler.shares_weights else ""),
            f"sync      {_size(sum(rank.sync_received for rank in plan.ranks))} between ranks",
            "KV cache  the model's own, measured once it is loaded"
            if topology.spec.general
            else f"KV cache  {_size(1000 * plan.kv_bytes_per_token)} per 1,000 tokens on a rank"
            + (f", and {_size(state)} per sequence" if (state := plan.state_bytes_per_sequence) else ""),
        ]
    lines += ["", f"{'memory per rank':<32}{'least':>11}{'most':>11}"]
    for name, title in (_ROWS if sampler else _OFFLINE_ROWS).items():
        sizes = [getattr(rank, name) for rank in plan.ranks]
        lines.append(f"{title:<32}{_size(min(sizes)):>11}{_size(max(sizes)):>11}")
    answers = "completions of full length" if sampler else f"answers of {ASSUMED_ANSWER_TOKENS}"
    note = f"Predictions, for prompts of {ASSUMED_PROMPT_TOKENS} tokens and {answers}."
    return "\n".join([*lines, "", note])


def example(config: Config) -> str:
    """A plan may be made where the data, the tokenizer or the tools are not, so it stands without one."""
    try:
        return "\n" + example_text(shortened(plan_example(config))).rstrip("\n")
    except InputError as error:
        return f"\nNo row can be shown, of the first {EXAMPLE_ROWS:,}. {error}"


def _size(size_bytes: int) -> str:
    return f"{size_bytes / 2**30:,.2f} GiB" if size_bytes >= 2**30 else f"{size_bytes / 2**20:,.1f} MiB"

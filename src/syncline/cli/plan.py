"""Prints a plan."""

import shlex
from dataclasses import asdict
from typing import Any

from syncline.errors import InputError
from syncline.recipes.plan import EXAMPLE_ROWS, Plan, plan_example
from syncline.report.example import example_text, shortened
from syncline.shards.box import dtype_name
from syncline.topology.fit import explain, size_text
from syncline.topology.search import HOST_GPUS
from syncline.trainer.memory import recomputes
from syncline.trainer.sharding import sharding_stage

_ROWS = {
    "trainer_state": "trainer state (between steps)",
    "frozen_towers": "frozen vision towers",
    "step_buffers": "gradients, gathered weights",
    "activations": "activations",
    "logits": "logits",
    "sampler_weights": "sampler weights",
    "kv_cache": "KV cache, sampler's passes",
    "sync_buffers": "sync buffers",
    "reserved": "allocator's gaps, CUDA, NCCL",
    "peak": "peak, of what is held at once",
    "host_copies": "host: saves, offload, pictures",
    "sync_received": "received in a sync",
}


def as_json(plan: Plan) -> dict[str, Any]:
    return {
        "parameters": plan.parameters,
        "tower_parameters": plan.tower.parameters if plan.tower else 0,
        "micro_batches": plan.micro_batches,
        "bubble": plan.schedule.bubble,
        "sync_bytes": sum(rank.sync_received for rank in plan.ranks),
        "kv_bytes_per_token": plan.kv_bytes_per_token,
        "state_bytes_per_sequence": plan.state_bytes_per_sequence,
        "other_models": [asdict(model) for model in plan.others],
        "ranks": [{name: getattr(rank, name) for name in _ROWS} for rank in plan.ranks],
        "fits": plan.fits,
        "overrides": plan.overrides,
    }


def as_text(plan: Plan) -> str:
    topology, trainer, sampler = plan.topology, plan.topology.roles["policy"].trainer, plan.topology.sampler
    device = f"{topology.device_type}, {dtype_name(topology.dtype)}"
    sharding = f", sharding stage {sharding_stage(trainer)}" if trainer.replicas > 1 else ""
    sharding += ", as 1 would leave too little memory" * ("trainer" in topology.picked_stages)
    lines = [
        f"model     {plan.config.model.path}: {plan.parameters / 1e6:,.0f}M parameters, {device}",
        f"ranks     {len(plan.ranks)}"
        + (f", {sampler.layout.ranks} of them vLLM's" if sampler and sampler.is_vllm else ""),
        f"trainer   {topology.roles['policy'].layout}{sharding}",
        f"pipeline  {trainer.pipeline.schedule}, {plan.micro_batches} micro-batches, "
        f"bubble {plan.schedule.bubble:.1%}, peak slots {max(plan.schedule.peak_slots)}",
        f"each      {_micro_batches(plan)}",
    ]
    if topology.spec.general:
        lines.insert(1, f"path      general: {topology.spec.general}")
    if tower := plan.tower:
        kind = {"frozen": "frozen", "full": "trained", "lora": "with adapters"}[topology.spec.source.tower]
        patches = tower.picture_patches(topology.workload.prompt_tokens)
        lines.append(
            f"tower     {tower.parameters / 1e6:,.0f}M parameters, {kind}; {patches:,} patches a picture"
        )
    for other in plan.others:
        kind = "trained" if other.trains else "frozen"
        lines.append(f"{other.name:<9} {other.layout}, {other.parameters / 1e6:,.0f}M parameters, {kind}")
    if sampler:
        lines += [
            f"sampler   {sampler.layout}"
            + (", on the trainer's own weights" if sampler.shares_weights else ""),
            f"sync      {size_text(sum(rank.sync_received for rank in plan.ranks))} between ranks",
            "KV cache  the model's own, measured once it is loaded"
            if topology.spec.general
            else f"KV cache  {size_text(1000 * plan.kv_bytes_per_token)} per 1,000 tokens on a rank"
            + (f", and {size_text(state)} per sequence" if (state := plan.state_bytes_per_sequence) else ""),
        ]
    lines += ["", f"{'memory per rank':<32}{'least':>11}{'most':>11}"]
    for name, title in _ROWS.items():
        if any(sizes := [getattr(rank, name) for rank in plan.ranks]):
            lines.append(f"{title:<32}{size_text(min(sizes)):>11}{size_text(max(sizes)):>11}")
    return "\n".join([*lines, "", _assumptions(plan)])


def _micro_batches(plan: Plan) -> str:
    role = plan.topology.roles["policy"]
    cut = role.micro_batches(plan.topology.workload)
    text = f"{cut.tokens:,} tokens" + (f" behind a held prompt of {cut.prefix:,}" if cut.prefix else "")
    text += ", recomputed" if recomputes(role.trainer, cut.tokens, role.kept_tokens) else ", not recomputed"
    is_auto = role.trainer.activation_checkpointing == "auto"
    return f"{text}; budget {role.token_budget:,}" + f", recomputed above {role.kept_tokens:,}" * is_auto


def _assumptions(plan: Plan) -> str:
    workload, is_set = plan.topology.workload, plan.config.data.max_length is not None
    answers = "completions" if plan.topology.sampler else "answers"
    sampled = workload.of_sampler.completion_tokens
    return (
        f"Predictions, for prompts of {workload.prompt_tokens:,} tokens and {answers} of "
        f"{workload.completion_tokens:,}. "
        + f"The sampler's are for an evaluation's {sampled:,}. " * (sampled > workload.completion_tokens)
        + ("That is all of data.max_length." if is_set else "If samples are longer, set data.max_length.")
    )


def verdict(plan: Plan) -> str:
    figures = explain(plan.topology, plan.verdict, is_searched=plan.gpus is not None)
    if plan.gpus is None:
        return f"\nVerdict: {'it fits' if plan.fits else 'it does not fit'}. {figures}"
    gpus = f"{plan.gpus} GPU{'s' * (plan.gpus > 1)}"
    if plan.topology.devices > plan.gpus:
        return (
            f"\nVerdict: it does not fit on {gpus}. Its models and driver.mode take {plan.topology.devices}."
        )
    if not plan.fits:
        return f"\nVerdict: it does not fit on {gpus}. The layout above comes nearest. {figures}"
    used = gpus if plan.topology.devices == plan.gpus else f"{plan.topology.devices} of the {gpus}"
    if plan.topology.devices > HOST_GPUS and plan.config.cluster.address is None:
        figures += " Several hosts also need cluster.backend=ray and cluster.address."
    return f"\nVerdict: it fits on {used}. {figures} Use: {shlex.join(plan.overrides)}"


def example(plan: Plan) -> str:
    """A plan may be made where the data, the tokenizer or the tools are not, so it stands without one."""
    try:
        return "\n" + example_text(shortened(plan_example(plan))).rstrip("\n")
    except InputError as error:
        return f"\nNo row can be shown, of the first {EXAMPLE_ROWS:,}. {error}"

"""What to change when memory runs out. It leaves out what is set already, and what the model can't take."""

from typing import Literal

from syncline.models.sizes import expert_count
from syncline.topology.topology import Role, SamplerRole, Topology
from syncline.trainer.sharding import running_stage

Need = Literal["weights", "forward", "step", "sampler", "cache", "sync", "save"]


def advice(topology: Topology, need: Need, role_name: str = "policy", moot: tuple[str, ...] = ()) -> str:
    """One sentence, for memory that is needed for that. Changes that start as one in `moot` are known not to help."""
    role, sampler = topology.roles.get(role_name) or topology.roles.get("policy"), topology.sampler
    changes: list[str] = []
    if role and need in ("forward", "step"):
        changes += _fewer_tokens(topology, role, trains=need == "step")
    if sampler and need == "cache":
        size = sampler.kv_cache_mb
        changes.append(f"lower rollout.kv_cache_mb from {size:g}" if size else "cap rollout.kv_cache_mb")
    if sampler and need == "sync" and not sampler.is_vllm:
        changes.append(f"lower sync.bucket_mb from {sampler.sync.bucket_mb:g}")
    if need == "save":  # only the last is written from where the state lies
        changes += ["set checkpoint.every above the run's steps, so that no save makes a copy"]
        changes += ["use lora"] * (topology.spec.lora is None) + ["spread the ranks over more hosts"]
    elif role and need != "cache" and not (need == "sampler" and topology.first_sampler_rank):
        changes += _fewer_weights(topology, role)
    if sampler and need != "save" and (need in ("sampler", "cache", "sync") or not sampler.is_apart):
        changes += _smaller_sampler(topology, sampler)
    changes = [each for each in changes if not each.startswith(moot)]
    *first, last = dict.fromkeys(changes or ["use a smaller model"])
    text = f"{', '.join(first)}{',' * (len(first) > 1)} or {last}" if first else last
    return f"{text[0].upper()}{text[1:]}."


def _fewer_tokens(topology: Topology, role: Role, trains: bool) -> list[str]:
    config, key, changes = role.trainer, topology.section(role), []
    if trains and config.activation_checkpointing is not True and role.kept_tokens:
        changes.append(f"set {key}.activation_checkpointing=true")
    if role.kept_tokens or role.token_budget > topology.workload.longest:  # otherwise each sample runs alone
        changes.append(f"set {key}.micro_batch_tokens below {role.token_budget}")
    if trains and config.pipeline.schedule == "gpipe":
        changes.append(f"set {key}.pipeline.schedule=1f1b")
    if topology.device_type == "cuda" and not role.spec.general:
        changes.append(f"split long samples over more GPUs with {key}.cp or {key}.tp")
    length = "rollout.max_completion_length or data.max_length" if topology.sampler else "data.max_length"
    return [*changes, f"lower {length}"]


def _fewer_weights(topology: Topology, role: Role) -> list[str]:
    config, key, optimizer, changes = role.trainer, topology.section(role), role.optimizer, []
    if config.replicas > 1 and config.pp == 1 and running_stage(config) < 3:
        changes.append(f"set {key}.sharding.stage=3")
    if role.layout.replicate > 1 and config.sharding.group_size != "auto":
        changes.append(f"raise {key}.sharding.group_size")
    if topology.device_type == "cuda":
        axes = (
            ["dp"]
            if role.spec.general
            else ["dp", "tp", "pp"] + ["ep"] * bool(expert_count(role.spec.config))
        )
        changes.append(f"use more GPUs (raise {' or '.join(f'{key}.{axis}' for axis in axes)})")
        changes += ["set dtype=bfloat16"] * (role.dtype.itemsize == 4)
    else:
        changes.append("use a host with more memory")
    if optimizer and optimizer.name == "adamw" and not optimizer.offload and role.spec.lora is None:
        is_own = role.key and optimizer != topology.roles["policy"].optimizer
        changes.append(f"set {f'{role.key}.' if is_own else ''}optimizer.offload=true")
    can_adapt = optimizer and role.key in ("", "roles.critic") and role.spec.lora is None
    return changes + [f"use {role.key and role.key + '.'}lora"] * bool(can_adapt)


def _smaller_sampler(topology: Topology, sampler: SamplerRole) -> list[str]:
    if topology.device_type == "cpu":
        return ["lower rollout.dp"] * (sampler.layout.dp > 1)
    changes = ["split the sampler with rollout.tp"] * (not sampler.spec.general)
    shares = "policy" in topology.roles and topology.first_sampler_rank == 0
    return changes + ["give it GPUs of its own with driver.mode=disaggregated"] * (shares and bool(changes))

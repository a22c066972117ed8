"""All that the vLLM side is told of a run."""

from dataclasses import dataclass
from pathlib import Path

from syncline.config.algorithm import AlgorithmConfig
from syncline.config.rollout import RolloutConfig
from syncline.config.schema import Config
from syncline.topology.topology import SamplerRole, Topology


@dataclass(frozen=True)
class VllmSettings:
    sampler: SamplerRole
    rollout: RolloutConfig
    device_type: str
    trainer_ranks: int
    overlaps: bool  # it samples while the trainer trains
    max_length: int  # of a prompt with its completion
    most_samples: int  # in flight at once
    timeout_s: float
    output_dir: str | None
    trains: bool
    algorithm: AlgorithmConfig
    # Known only as servers start:
    model_folder: Path | None = None  # in place of the model's own
    memory_share: float | None = None  # of each GPU, if the trainer is on them too


def vllm_settings(config: Config, topology: Topology) -> VllmSettings:
    assert topology.sampler is not None
    bound = config.driver.staleness_bound
    return VllmSettings(
        topology.sampler,
        config.rollout,
        topology.device_type,
        topology.trainer_ranks,
        bound > 0,
        config.data.max_length or topology.spec.context_length,
        config.batch_size * config.algorithm.num_generations * (bound + 1),
        config.cluster.timeout_s,
        config.output_dir,
        bool(topology.trained_roles),
        config.algorithm,
    )

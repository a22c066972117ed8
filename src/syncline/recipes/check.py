"""`syncline check`: does this layout give the numbers that one process gives?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from syncline.algorithms.own_loss import Sample
from syncline.algorithms.policy_loss import PolicyBatch, PolicyLoss
from syncline.config.algorithm import AlgorithmConfig
from syncline.config.cluster import ClusterConfig
from syncline.config.load import load_config
from syncline.config.rollout import DriverConfig
from syncline.config.schema import Config
from syncline.config.trainer import TrainerConfig
from syncline.data.stream import PromptStream
from syncline.driver.groups import sample_groups
from syncline.errors import InputError
from syncline.models.decoder import first_layers
from syncline.recipes.offline import prepare
from syncline.rewards.entries import reward_models
from syncline.run.task import read_rows, tokenised
from syncline.runtime.fresh import fresh_tensors
from syncline.runtime.inputs import Inputs, read_model
from syncline.runtime.loading import Weights, model_weights, starting_weights
from syncline.runtime.runtime import Runtime
from syncline.samples import Completion, OfflineExample, Prompt, TokenSequence
from syncline.sampling import Sampling
from syncline.shards.box import Box, Shard, ShardSpec
from syncline.topology.resolve import resolve_topology

GRADIENT_TOLERANCE = 1e-4  # of each tensor's norm
LOGPROB_TOLERANCE = 1e-3
_NEW_TOKENS = 16  # longer answers would take longer and show no more
_FLOAT32 = ["dtype=float32", "rollout.dtype=float32", "sync.validate=true"]
_ONE_PROCESS_SECTIONS = {"trainer": TrainerConfig(), "driver": DriverConfig(), "cluster": ClusterConfig()}
_ONE_PROCESS = ["rollout.dp=1", "rollout.tp=1", "rollout.pp=1", "rollout.kv_cache_mb=auto"]
_ONE_PROCESS += ["rollout.engine=builtin", "rollout.vllm={}"]


@dataclass(frozen=True)
class Finding:
    passed: bool
    text: str


@dataclass(frozen=True)
class _Trial:
    sequences: list[TokenSequence]
    gradients: list[list[Shard]]  # by rank
    greedy: list[Completion]


def check(config: Config, layers: int | None) -> list[Finding]:
    is_online = config.algorithm.is_online
    # In float32 a run may make no off-policy correction, and would then refuse its cap.
    uncapped = config.algorithm.model_copy(update={"importance_cap": AlgorithmConfig().importance_cap})
    config = load_config(
        config.model_copy(update={"algorithm": uncapped}), _FLOAT32 if is_online else ["dtype=float32"]
    )
    rows = read_rows(config, "train", None)
    whole = read_model(config, reward_models(config.rewards))
    split = whole if layers is None else _shortened(whole, layers)
    alone, sources = _in_one_process(split), starting_weights(whole).sources
    if config.lora is not None:  # as adapters start, B is zero, and so would A's gradient be
        adapters = fresh_tensors(whole.spec, config.seed, inert=False)
        sources = {
            **sources,
            "policy": [replace(s, tensors={**s.tensors, **adapters}) for s in sources["policy"]],
        }
    names = ["policy"] if is_online else list(split.topology.roles)
    weights = Weights({name: sources[name] for name in names})
    stream = PromptStream(tokenised(whole, rows), shuffle=config.data.shuffle, seed=config.seed, epochs=None)
    draws, trial = stream.take(config.batch_size), _online_trial if is_online else _offline_trial
    expected = trial(_holding(alone, names), weights, draws, [])
    found = trial(_holding(split, names), weights, draws, expected.sequences)
    sampler = f", sampler {split.topology.sampler.layout}" if split.topology.sampler else ""
    findings = [
        Finding(
            True, f"layout: trainer {split.topology.roles['policy'].layout}{sampler}, against one process"
        ),
        compare_gradients(found.gradients, expected.gradients[0]),
    ]
    if is_online:
        findings.append(
            Finding(True, "sync: the sampler's checksums equal the trainer's")
        )  # it would have raised
        findings.append(compare_greedy(found.greedy, expected.greedy))
    for name, role in list(split.topology.roles.items())[1:]:
        # A new head is not zero here, as it is in a run: no gradient would get past it.
        source = model_weights(spec := whole.topology.roles[name].spec)
        weights = Weights(
            {"policy": [replace(source, tensors={**fresh_tensors(spec, config.seed), **source.tensors})]}
        )
        (ours,), theirs = (_role_trial(each, name, weights, expected.sequences) for each in (alone, split))
        subject = f"{name} ({role.layout})" + (", its gradient" if role.optimizer else "")
        findings.append(compare_gradients(theirs, ours, subject))
    return findings


def _shortened(inputs: Inputs, layers: int) -> Inputs:
    if inputs.config.rollout.engine == "vllm":
        raise InputError("--layers can't shorten vLLM's model. Add rollout.engine=builtin rollout.vllm={}.")
    if not 1 <= layers <= (total := inputs.spec.config.num_hidden_layers):
        raise InputError(f"--layers={layers}, but the model has {total} layers. Use 1 to {total}.")
    models = inputs.models.changed(
        lambda spec: first_layers(spec, min(layers, spec.config.num_hidden_layers))
    )
    return replace(inputs, models=models, topology=resolve_topology(inputs.config, models, inputs.hardware))


def _in_one_process(inputs: Inputs) -> Inputs:
    roles = [f"{role.key}.trainer={{}}" for role in inputs.topology.companions.values()]
    overrides = [*roles, *_ONE_PROCESS * inputs.config.algorithm.is_online, "roles.reward_model={}"]
    config = load_config(inputs.config.model_copy(update=_ONE_PROCESS_SECTIONS), overrides)
    return replace(inputs, config=config, topology=resolve_topology(config, inputs.models, inputs.hardware))


def _holding(inputs: Inputs, names: Sequence[str]) -> Inputs:
    roles = {name: inputs.topology.roles[name] for name in names}
    return replace(inputs, topology=replace(inputs.topology, roles=roles, classifiers={}, whole_replicas=0))


def _offline_trial(
    inputs: Inputs,
    weights: Weights,
    draws: Sequence[tuple[int, OfflineExample]],
    sequences: list[TokenSequence],
) -> _Trial:
    with Runtime.open(inputs, weights) as runtime:
        samples, loss = prepare(runtime, [example for _, example in draws])
        runtime.forward_backward(samples, loss)
        gradients = runtime.models["policy"].gradients(loss.divisor(samples))
    return _Trial([sequence for _, example in draws for sequence in example.sequences], gradients, [])


def _online_trial(
    inputs: Inputs, weights: Weights, draws: Sequence[tuple[int, Prompt]], sequences: list[TokenSequence]
) -> _Trial:
    """On `sequences`, or if there are none on samples of its own."""
    size, temperature = inputs.config.algorithm.num_generations, inputs.config.rollout.temperature
    draws = [(draw, replace(p, max_new_tokens=min(p.max_new_tokens, _NEW_TOKENS))) for draw, p in draws]
    with Runtime.open(inputs, weights) as runtime:
        runtime.sync(0)
        if not sequences:
            groups = sample_groups(
                runtime, runtime.detokenizer, draws, size, Sampling(temperature), ("check",)
            )
            sequences = [
                TokenSequence(g.prompt.token_ids, c.token_ids.tolist()) for g in groups for c in g.completions
            ]
        # Made-up advantages, since real rewards could all be equal and leave no gradient to compare.
        advantages = [(index + 1) / size * (-1) ** index for index in range(size)] * len(draws)
        by_token = np.repeat(advantages, [len(each.completion_ids) for each in sequences])
        runtime.forward_backward(
            PolicyBatch.of(sequences, temperature, advantages=by_token), PolicyLoss(0.2, 0.2)
        )
        gradients = runtime.models["policy"].gradients()
        greedy = sample_groups(runtime, runtime.detokenizer, draws, 1, Sampling(0), ("check",))
    return _Trial(sequences, gradients, [group.completions[0] for group in greedy])


def _role_trial(
    inputs: Inputs, name: str, weights: Weights, sequences: Sequence[TokenSequence]
) -> list[list[Shard]]:
    """Started by itself: every rank's shards of a trained model's gradient, or a frozen one's outputs as a tensor."""
    role = inputs.topology.roles[name]
    topology = replace(_holding(inputs, []).topology, spec=role.spec, roles={"policy": role}, sampler=None)
    size = role.spec.config.vocab_size  # a reward model's may be smaller than the policy's
    ids = [[[int(token) % size for token in part] for part in each[:2]] for each in sequences]
    samples = [
        Sample(prompt_ids=prompt, completion_ids=completion, temperature=1.0) for prompt, completion in ids
    ]
    with Runtime.open(replace(inputs, topology=topology), weights) as runtime:
        if role.optimizer is not None:
            runtime.forward_backward(samples, lambda outputs, sample: (outputs - 1).square())
            return runtime.models["policy"].gradients()
        outputs = torch.cat(runtime.forward(samples))
    shape = tuple(outputs.shape)
    return [[Shard(ShardSpec("its outputs", shape, Box.whole(shape)), outputs)]]


def compare_gradients(
    found: Sequence[Sequence[Shard]], expected: Sequence[Shard], subject: str = "gradient"
) -> Finding:
    """Every rank's every shard, replicas included."""
    wholes = {shard.spec.name: shard for shard in expected}
    if missing := wholes.keys() - {shard.spec.name for shards in found for shard in shards}:
        return Finding(False, f"{subject}: no rank holds {min(missing)}")
    norms = {name: shard.tensor.norm().item() for name, shard in wholes.items()}
    floor = 1e-3 * max(norms.values())  # a gradient that is zero but for rounding has no scale of its own
    errors = [
        (
            (shard.tensor - wholes[shard.spec.name].view(shard.spec.box)).norm().item()
            / max(norms[shard.spec.name], floor),
            shard.spec.name,
            rank,
        )
        for rank, shards in enumerate(found)
        for shard in shards
    ]
    error, name, rank = next((entry for entry in errors if entry[0] != entry[0]), max(errors))  # NaN first
    text = f"{subject}: relative difference {error:.1e} at most, in {name} on rank {rank}"
    return Finding(error <= GRADIENT_TOLERANCE, f"{text} (limit {GRADIENT_TOLERANCE:.0e})")


def compare_greedy(found: Sequence[Completion], expected: Sequence[Completion]) -> Finding:
    """Two outputs may part at a near-tie: there the tokens differ and the log-probs don't."""
    gap, parted = 0.0, 0
    for ours, theirs in zip(found, expected, strict=True):
        for position, (token, other) in enumerate(zip(ours.token_ids, theirs.token_ids, strict=False)):
            gap = max(gap, abs(ours.logprobs[position] - theirs.logprobs[position]))
            if token != other:
                parted += 1
                break
    text = f"greedy outputs: {len(found) - parted} of {len(found)} equal, log-probs within {gap:.1e}"
    passed = gap <= LOGPROB_TOLERANCE and 2 * parted <= len(found)
    return Finding(passed, f"{text} (limit {LOGPROB_TOLERANCE:.0e})")

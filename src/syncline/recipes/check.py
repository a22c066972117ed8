"""`syncline check`: does this layout give the numbers that one process gives?"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from syncline.algorithms.policy_loss import PolicyExample, PolicyLoss
from syncline.checkpoint.source import Source
from syncline.config.algorithm import AlgorithmConfig
from syncline.config.cluster import ClusterConfig
from syncline.config.load import load_config
from syncline.config.rollout import DriverConfig
from syncline.config.schema import Config
from syncline.config.trainer import TrainerConfig
from syncline.data.rows import Rows
from syncline.data.stream import PromptStream
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.driver.groups import sample_groups
from syncline.errors import InputError
from syncline.models.decoder import first_layers
from syncline.recipes.check_roles import in_one_process, lively_weights, shortened, try_role
from syncline.recipes.inputs import Inputs, read_model, read_rows
from syncline.recipes.objectives import OBJECTIVES
from syncline.recipes.offline import read_lessons
from syncline.recipes.reward_models import place_reward_models
from syncline.runtime.fresh import fresh_tensors
from syncline.runtime.loading import load_reference, load_weights, starting_weights
from syncline.runtime.model import Model
from syncline.runtime.workers import placed
from syncline.samples import Completion, OfflineExample, Prompt, TokenSequence
from syncline.sampling import Sampling
from syncline.shards.box import Shard
from syncline.topology.roles import Role
from syncline.topology.topology import Setup, make_setup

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
    examples: list[PolicyExample]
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
    inputs = read_model(config)
    whole = place_reward_models(inputs.setup)
    weights, spec = starting_weights(inputs.setup), inputs.setup.spec
    if config.lora is not None:  # as adapters start, B is zero, and so would A's gradient be
        adapters = fresh_tensors(spec, config.seed, inert=False)
        weights = [replace(source, tensors={**source.tensors, **adapters}) for source in weights]
    if layers is not None:
        if inputs.setup.uses_vllm:
            raise InputError(
                "--layers can't shorten vLLM's model. Add rollout.engine=builtin rollout.vllm={}."
            )
        if not 1 <= layers <= (total := spec.config.num_hidden_layers):
            raise InputError(f"--layers={layers}, but the model has {total} layers. Use 1 to {total}.")
        spec = first_layers(spec, layers)
    others = {name: shortened(whole, role, layers) for name, role in whole.roles.items() if name != "policy"}
    one_process = load_config(
        config.model_copy(update=_ONE_PROCESS_SECTIONS), _ONE_PROCESS if is_online else []
    )
    alone, split = (make_setup(each, spec, inputs.setup.end_token_ids) for each in (one_process, config))
    if is_online:
        findings, examples = _check_online(inputs, rows, weights, _with(alone, {}), _with(split, {}))
    else:
        single = {name: in_one_process(role) for name, role in others.items()}
        findings, examples = _check_offline(inputs, rows, weights, _with(alone, single), _with(split, others))
    for name, role in others.items():
        source = lively_weights(whole, whole.roles[name])
        (expected,) = try_role(alone, in_one_process(role), source, examples)
        subject = f"{name} ({role.layout})" + (", its gradient" if role.optimizer else "")
        findings.append(compare_gradients(try_role(split, role, source, examples), expected, subject))
    return findings


def _with(setup: Setup, others: Mapping[str, Role]) -> Setup:
    return replace(setup, roles={"policy": setup.roles["policy"], **others})


def _check_offline(
    inputs: Inputs, rows: Rows, weights: Sequence[Source], alone: Setup, split: Setup
) -> tuple[list[Finding], Sequence[TokenSequence]]:
    config = inputs.setup.config
    stream = PromptStream(
        read_lessons(inputs, rows), shuffle=config.data.shuffle, seed=config.seed, epochs=None
    )
    lessons = [lesson for _, lesson in stream.take(config.batch_size)]
    expected, found = (_offline_gradients(inputs, setup, weights, lessons) for setup in (alone, split))
    return [
        Finding(True, f"layout: trainer {split.trainer}, against one process"),
        compare_gradients(found, expected[0]),
    ], [example for lesson in lessons for example in lesson.examples]


def _offline_gradients(
    inputs: Inputs, setup: Setup, weights: Sequence[Source], lessons: Sequence[OfflineExample]
) -> list[list[Shard]]:
    with placed(setup) as placement:
        load_weights(placement.trainers, "policy", weights)
        load_reference(placement.trainers, inputs.setup)
        objective = OBJECTIVES[setup.config.algorithm.name](placement.trainers, setup)
        batch = objective.prepare(lessons)
        return objective.policy.gradients(batch.examples, 1.0, objective.loss, batch.weight)


def _check_online(
    inputs: Inputs, rows: Rows, weights: Sequence[Source], alone: Setup, split: Setup
) -> tuple[list[Finding], Sequence[TokenSequence]]:
    config = inputs.setup.config
    stream = PromptStream(inputs.prompts(rows), shuffle=config.data.shuffle, seed=config.seed, epochs=None)
    draws = [
        (draw, replace(p, max_new_tokens=min(p.max_new_tokens, _NEW_TOKENS)))
        for draw, p in stream.take(config.batch_size)
    ]
    expected = _trial(inputs, alone, weights, draws, None)
    found = _trial(inputs, split, weights, draws, expected.examples)
    return [
        Finding(True, f"layout: trainer {split.trainer}, sampler {split.sampler}, against one process"),
        compare_gradients(found.gradients, expected.gradients[0]),
        Finding(True, "sync: the sampler's checksums equal the trainer's"),  # it would have raised
        compare_greedy(found.greedy, expected.greedy),
    ], expected.examples


def _trial(
    inputs: Inputs,
    setup: Setup,
    weights: Sequence[Source],
    draws: Sequence[tuple[int, Prompt]],
    examples: list[PolicyExample] | None,
) -> _Trial:
    temperature = setup.config.rollout.temperature
    detokenizer = Detokenizer(inputs.tokenizer, setup.end_token_ids)
    with placed(setup) as placement:
        workers, sampler = placement.trainers, placement.sampler
        load_weights(workers, "policy", weights)
        placement.publish(0)
        if examples is None:
            size = setup.config.algorithm.num_generations
            groups = sample_groups(sampler, detokenizer, draws, size, Sampling(temperature), ("check",))
            # Made-up advantages, since real rewards could all be equal and leave no gradient to compare.
            examples = [
                PolicyExample(
                    group.prompt.token_ids, completion.token_ids, (index + 1) / size * (-1) ** index
                )
                for group in groups
                for index, completion in enumerate(group.completions)
            ]
        tokens = sum(len(example.completion_ids) for example in examples)
        gradients = Model(workers, setup, "policy").gradients(
            examples, temperature, PolicyLoss(0.2, 0.2, 0), tokens
        )
        greedy = sample_groups(sampler, detokenizer, draws, 1, Sampling(0), ("check",))
    return _Trial(examples, gradients, [group.completions[0] for group in greedy])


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

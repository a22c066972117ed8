"""`syncline check`: does this layout give the numbers that one process gives, and that transformers does?"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncline.algorithms.distill_loss import DistillLoss
from syncline.algorithms.own_samples import Sample
from syncline.algorithms.policy_loss import PolicyBatch, PolicyLoss
from syncline.checkpoint.form import in_file_form
from syncline.checkpoint.source import Source
from syncline.config.algorithm import AlgorithmConfig
from syncline.config.cluster import ClusterConfig
from syncline.config.load import load_config
from syncline.config.rollout import DriverConfig
from syncline.config.schema import Config
from syncline.config.trainer import TrainerConfig
from syncline.data.stream import PromptStream
from syncline.driver.groups import sample_groups
from syncline.errors import InputError
from syncline.models.original import Original
from syncline.models.paths import tensor_shapes, trained_rows, tuned_only
from syncline.models.processor import Processor
from syncline.models.spec import SCORE, ModelSpec
from syncline.models.variants import first_layers
from syncline.placeholders import locate
from syncline.pretrained.form import carried_tensors, file_assemblies
from syncline.pretrained.names import Names, names_of
from syncline.pretrained.rows import with_rows
from syncline.recipes.comparisons import Finding, compare_gradients, compare_greedy, compare_outputs
from syncline.recipes.objectives import prepare
from syncline.rewards.entries import reward_models
from syncline.run.sources import all_rewards, read_sources
from syncline.run.task import load_own_loss, mixed
from syncline.runtime.fresh import fresh_tensors
from syncline.runtime.inputs import Inputs, read_model
from syncline.runtime.loading import Weights, model_weights, starting_weights
from syncline.runtime.runtime import Runtime
from syncline.samples import Completion, OfflineExample, Prompt, TokenSequence
from syncline.sampling import Sampling
from syncline.shards.box import Shard
from syncline.shards.files import TOKEN_ROWS
from syncline.topology.resolve import resolve_topology
from syncline.topology.topology import Role
from syncline.trainer.work import Loss

_NEW_TOKENS = 16  # longer answers would take longer and show no more
_ORIGINAL_SEQUENCES = 8  # transformers takes them one by one
_REWARD_MODEL = "roles.reward_model"
_FLOAT32 = ["dtype=float32", "rollout.dtype=float32", "sync.validate=true"]
# It cuts no tokens, and a vLLM that reports the kept ones would give each greedy token a log-prob of 0.
_UNCUT = ["rollout.top_k=0", "rollout.top_p=1", "algorithm.replay_sampling_mask=false"]
_ONE_PROCESS_SECTIONS = {"trainer": TrainerConfig(), "driver": DriverConfig()}
_ONE_PROCESS = ["rollout.dp=1", "rollout.tp=1", "rollout.pp=1", "rollout.kv_cache_mb=auto"]
_ONE_PROCESS += ["rollout.engine=builtin", "rollout.vllm={}"]


@dataclass(frozen=True)
class _Trial:
    sequences: list[TokenSequence]
    gradients: list[list[Shard]]  # by rank
    greedy: list[Completion]
    decoding: list[Finding]  # its own samples' log-probs against the trainer's, if it made any


def check(config: Config, layers: int | None) -> list[Finding]:
    is_online = config.algorithm.is_online
    # In float32 a run may make no off-policy correction, and would then refuse its cap.
    uncapped = config.algorithm.model_copy(update={"importance_cap": AlgorithmConfig().importance_cap})
    config = load_config(
        config.model_copy(update={"algorithm": uncapped}),
        _FLOAT32 + _UNCUT if is_online else ["dtype=float32"],
    )
    rows = read_sources(config, "train", None)
    models = reward_models(all_rewards(config))
    whole = read_model(config, models, must_fit="step" if layers is None else None, rows=rows)
    split = whole if layers is None else _shortened(whole, layers)
    alone, sources = _in_one_process(split), starting_weights(whole).sources
    if config.lora is not None:  # as adapters start, B is zero, and so would A's gradient be
        adapters = fresh_tensors(whole.spec, config.seed, inert=False)
        sources = {
            **sources,
            "policy": [replace(s, tensors={**s.tensors, **adapters}) for s in sources["policy"]],
        }
    in_step = ["policy", "teacher"] if config.algorithm.name == "distill" else ["policy"]
    names = in_step if is_online else list(split.topology.roles)
    weights = Weights({name: sources[name] for name in names})
    stream = PromptStream(mixed(whole, rows), shuffle=config.data.shuffle, seed=config.seed, epochs=None)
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
        synced = Finding(True, "sync: the sampler's checksums equal the trainer's")  # it would have raised
        findings += [synced, compare_greedy(found.greedy, expected.greedy), *expected.decoding]
    for name, role in list(split.topology.roles.items())[1:]:
        weights = Weights({"policy": [_own_weights(whole.topology.roles[name].spec, config.seed)]})
        (ours,), theirs = (_role_trial(each, name, weights, expected.sequences) for each in (alone, split))
        subject = f"{name} ({role.layout})" + (", its gradient" if role.optimizer else "")
        findings.append(compare_gradients(theirs, ours, subject))
    sequences = expected.sequences[:: -(-len(expected.sequences) // _ORIGINAL_SEQUENCES)]
    if not any(each.pictures for each in sequences):
        sequences += [each for each in expected.sequences if each.pictures][:1]
    for name in {role.spec.folder: name for name, role in reversed([*split.topology.roles.items()])}.values():
        findings += _against_transformers(alone, name, whole.topology.roles[name].spec, sequences)
    return findings


def _own_weights(spec: ModelSpec, seed: int) -> Source:
    """New adapters and heads are not zero here, as they are in a run: no gradient would get past them."""
    source = model_weights(spec)
    return replace(source, tensors={**fresh_tensors(spec, seed, inert=False), **source.tensors})


def _shortened(inputs: Inputs, layers: int) -> Inputs:
    if inputs.config.rollout.engine == "vllm":
        raise InputError("--layers can't shorten vLLM's model. Add rollout.engine=builtin rollout.vllm={}.")
    if general := next((spec for spec in inputs.models.specs.values() if spec.general), None):
        raise tuned_only(general, "--layers", "Check the model whole.")
    if not 1 <= layers <= (total := inputs.spec.config.num_hidden_layers):
        raise InputError(f"--layers={layers}, but the model has {total} layers. Use 1 to {total}.")
    models = inputs.models.changed(lambda spec: _first_layers(spec, layers))
    topology = resolve_topology(inputs.config, models, inputs.hardware)
    if not any(map(topology.spec.trains, tensor_shapes(topology.spec))):
        raise InputError(f"--layers={layers} leaves none of lora.target_modules. Use more layers.")
    return replace(inputs, models=models, topology=topology)


def _first_layers(spec: ModelSpec, layers: int) -> ModelSpec:
    if getattr(spec.config, "num_kv_shared_layers", 0) or getattr(
        spec.config, "hidden_size_per_layer_input", 0
    ):
        raise InputError(
            f"--layers can't shorten {spec.source.path}, whose layers share tensors. Check it whole."
        )
    return first_layers(spec, min(layers, spec.config.num_hidden_layers))


def _in_one_process(inputs: Inputs) -> Inputs:
    roles = [f"{role.key}.trainer={{}}" for role in inputs.topology.companions.values()]
    overrides = [*roles, *_ONE_PROCESS * inputs.config.algorithm.is_online, "roles.reward_model={}"]
    # The GPUs of an existing cluster may be the only ones.
    cluster = inputs.config.cluster if inputs.config.cluster.address else ClusterConfig()
    config = load_config(
        inputs.config.model_copy(update=_ONE_PROCESS_SECTIONS | {"cluster": cluster}), overrides
    )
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
    own_loss = load_own_loss(inputs.config)
    with Runtime.open(inputs, weights) as runtime:
        step = prepare(runtime, [example for _, example in draws], own_loss, runtime.forward)
        runtime.forward_backward(step.batch, step.loss)
        gradients = runtime.models["policy"].gradients(step.divisor)
    return _Trial([sequence for _, example in draws for sequence in example.sequences], gradients, [], [])


def _online_trial(
    inputs: Inputs, weights: Weights, draws: Sequence[tuple[int, Prompt]], sequences: list[TokenSequence]
) -> _Trial:
    """On `sequences`, or if there are none on samples of its own."""
    size, temperature = inputs.config.algorithm.num_generations, inputs.config.rollout.temperature
    draws = [(draw, replace(p, max_new_tokens=min(p.max_new_tokens, _NEW_TOKENS))) for draw, p in draws]
    with Runtime.open(inputs, weights) as runtime:
        runtime.sync(0)
        sampled: list[Tensor] = []
        if not sequences:
            groups = sample_groups(
                runtime, runtime.detokenizer, draws, size, Sampling(temperature), ("check",)
            )
            sequences = [
                TokenSequence(g.prompt.token_ids, c.token_ids.tolist(), None, g.prompt.pictures)
                for g in groups
                for c in g.completions
            ]
            sampled = [torch.tensor(c.logprobs) for g in groups for c in g.completions]
        # Made-up advantages, since real rewards could all be equal and leave no gradient to compare.
        advantages = [(index + 1) / size * (-1) ** index for index in range(size)] * len(draws)
        by_token = np.repeat(advantages, [len(each.completion_ids) for each in sequences])
        loss: Loss = PolicyLoss(0.2, 0.2)
        if "teacher" in runtime.models:
            loss = DistillLoss(inputs.config.algorithm.teacher_share)
        logprobs = runtime.forward_backward(PolicyBatch.of(sequences, temperature, advantages=by_token), loss)
        gradients = runtime.models["policy"].gradients()
        greedy = sample_groups(runtime, runtime.detokenizer, draws, 1, Sampling(0), ("check",))
    subject = "sampler, against the trainer: log-probs"
    decoding = [compare_outputs(sampled, [torch.tensor(logprobs)], subject)] if sampled else []
    return _Trial(sequences, gradients, [group.completions[0] for group in greedy], decoding)


def _as_policy(inputs: Inputs, role: Role) -> Inputs:
    topology = replace(_holding(inputs, []).topology, spec=role.spec, roles={"policy": role}, sampler=None)
    return replace(inputs, topology=topology)


def _samples(role: Role, sequences: Sequence[TokenSequence]) -> list[Sample]:
    """All of a completion is scored, so what comes up to its last picture is moved to its prompt."""
    if role.key == _REWARD_MODEL:
        processor, tokenizer = Processor(role.spec), role.spec.load_tokenizer()
        sequences = [_for_reward_model(each, role.spec, processor, tokenizer) for each in sequences]
    samples, size = [], role.spec.config.vocab_size
    for prompt, completion, _, pictures in sequences:
        ids = [int(token) % size for token in (*prompt, *completion)]
        cut = max([len(prompt), *(own[-1] + 1 for _, own in locate(np.array(ids), pictures))])
        samples.append(
            Sample(prompt_ids=ids[:cut], completion_ids=ids[cut:], temperature=1.0, pictures=pictures)
        )
    return samples


def _for_reward_model(
    sequence: TokenSequence, spec: ModelSpec, processor: Processor, tokenizer: Any
) -> TokenSequence:
    """Its vocabulary may be smaller than the policy's, and it has its own tokens for pictures, if any."""
    size, own = spec.config.vocab_size, processor.token_id
    prompt, completion = ([0 if t % size == own else t % size for t in part] for part in sequence[:2])
    shown = [] if processor.why_blind else [processor.show(each.picture) for each in sequence.pictures]
    first = tokenizer.encode("".join(text for text, _ in shown), add_special_tokens=False)
    return TokenSequence(first + prompt, completion, None, tuple(each for _, each in shown))


def _loss(outputs: Tensor, sample: Sample) -> Tensor:
    return (outputs - 1).square()


def _role_trial(
    inputs: Inputs, name: str, weights: Weights, sequences: Sequence[TokenSequence]
) -> list[list[Shard]]:
    """Started by itself: every rank's shards of a trained model's gradient, or a frozen one's outputs as a tensor."""
    role = inputs.topology.roles[name]
    with Runtime.open(_as_policy(inputs, role), weights) as runtime:
        if role.optimizer is not None:
            runtime.forward_backward(_samples(role, sequences), _loss)
            return runtime.models["policy"].gradients()
        return [[Shard.whole("its outputs", torch.cat(runtime.forward(_samples(role, sequences))))]]


def _against_transformers(
    inputs: Inputs, name: str, full: ModelSpec, sequences: Sequence[TokenSequence]
) -> list[Finding]:
    """A role in one process, on its model's own weights. `full` is its model with all layers."""
    role = replace(inputs.topology.roles[name], router_aux_loss_coef=0.0)
    source, samples = _own_weights(full, inputs.config.seed), _samples(role, sequences)
    samples = [each for each in samples if each.prompt_ids]
    with Runtime.open(_as_policy(inputs, role), Weights({"policy": [source]})) as runtime:
        found = runtime.forward_backward(samples, _loss) if role.optimizer else runtime.forward(samples)
        gradients = runtime.models["policy"].gradients(1) if role.optimizer else None
    names = names_of(role.spec)
    original, expected = _original(role.spec, source, names, is_cut=role.spec.config is not full.config), []
    with torch.set_grad_enabled(gradients is not None):
        for sample in samples:
            outputs = original.outputs(sample.prompt_ids, sample.completion_ids, sample.pictures)
            expected.append(outputs.detach())
            if gradients:
                _loss(outputs, sample).sum().backward()
    subject = "transformers" if name == "policy" else f"transformers, for {name}"
    subject += ", with pictures" * any(each.pictures for each in samples)
    findings = [
        compare_outputs(found, expected, f"{subject}: {'values' if role.spec.scores else 'log-probs'}")
    ]
    if gradients:
        own, added = original.gradients()
        wanted, held = added | names.of_loaded(own), {shard.spec.name for shard in gradients[0]}
        for table, ids in trained_rows(role.spec).items():
            wanted[table + TOKEN_ROWS] = wanted.pop(f"{table}.weight")[list(ids)]
        # transformers' model may have more, such as a tower or a tied tensor's second name.
        held |= {key for key in wanted if wanted[key].any()} - {key for group in names.tied for key in group}
        shards = [Shard.whole(key, each) for key, each in wanted.items() if key in held]
        findings.append(compare_gradients(gradients, shards, f"{subject}: gradient"))
    return findings


def _original(spec: ModelSpec, source: Source, names: Names, is_cut: bool) -> Original:
    """transformers reads the files itself, unless they need merging, new rows, dequantising or cutting short."""
    held = list(tensor_shapes(spec))
    added = {name: source.tensors[name].read() for name in held if name == SCORE or ".lora_" in name}
    weights = None
    saves = spec.lora and spec.lora.modules_to_save
    if (
        spec.adapters
        or spec.added
        or spec.token_rows
        or saves
        or spec.quantization
        or (spec.multimodal and is_cut)
    ):
        ours = {name: source.tensors[name] for name in held if name not in added}
        for table, ids in trained_rows(spec).items():
            ours[f"{table}.weight"] = with_rows(
                ours[f"{table}.weight"], ids, ours.pop(table + TOKEN_ROWS).read
            )
        if not spec.why_blind:
            ours = in_file_form(ours, file_assemblies(spec)) | carried_tensors(spec)
        # Not in their own dtype, which would round what is dequantised or merged.
        weights = {
            n: t.read() if t.dtype.is_floating_point else t.read(dtype=t.dtype) for n, t in ours.items()
        }
    return Original(spec, weights, added, names.in_whole)

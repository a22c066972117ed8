"""The reference: stock transformers, one process, one sequence at a time, float32."""

import random
import statistics
from contextlib import contextmanager

import torch
import transformers

from syncline import Sample
from tests.tiny import VOCAB_SIZE


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager", experts_implementation="eager"
    )


def distributions(model, prompt_ids, completion_ids, temperature=1.0):
    ids = torch.tensor([[*prompt_ids, *map(int, completion_ids)]])
    logits = model(ids, use_cache=False).logits[0, len(prompt_ids) - 1 : -1]
    return (logits / temperature).log_softmax(-1)


def logprobs(model, prompt_ids, completion_ids, temperature=1.0):
    return distributions(model, prompt_ids, completion_ids, temperature)[
        range(len(completion_ids)), [*map(int, completion_ids)]
    ]


def divergences(student, teacher, prompt_ids, completion_ids, name, weight=0.5, temperature=1.0):
    ours, theirs = (distributions(m, prompt_ids, completion_ids, temperature) for m in (student, teacher))
    p, q = ours.exp(), theirs.detach()[:, : ours.shape[1]].softmax(-1)

    def kl(a, b):
        return (a * (a / b).log()).sum(-1)

    if name != "jsd":
        return kl(p, q) if name == "reverse_kl" else kl(q, p)
    mixture = weight * q + (1 - weight) * p
    return weight * kl(q, mixture) + (1 - weight) * kl(p, mixture)


def policy_loss(model, examples, temperature=1.0):
    total = sum(
        -e.advantage * logprobs(model, e.prompt_ids, e.completion_ids, e.temperature or temperature).sum()
        for e in examples
    )
    return total / sum(len(e.completion_ids) for e in examples)


def gradients(folder, examples, temperature=1.0):
    policy_loss(model := load(folder), examples, temperature).backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def ragged_examples(groups=4, longest=14, seed=0):
    """Groups under one system prompt, with duplicates, nested completions and the padding token."""
    rng = random.Random(seed)

    def tokens(count):
        return [rng.randrange(VOCAB_SIZE) for _ in range(count)]

    system, examples = [1, *tokens(4), 2], []
    for _ in range(groups):
        prompt, first = system + tokens(rng.randint(1, 9)), [*tokens(rng.randint(3, longest)), 2]
        for completion in (first, first, first[:2] + tokens(3), first[:1], tokens(rng.randint(1, longest))):
            examples.append(Sample(prompt_ids=prompt, completion_ids=completion, advantage=rng.gauss(0, 1)))
    examples.append(Sample(prompt_ids=[7], completion_ids=[2], advantage=0.5))
    rng.shuffle(examples)
    return examples


def sequences(examples):
    """As `PackedBatch.of` takes them."""
    return [(each.prompt_ids, each.completion_ids, each.sampled) for each in examples]


def replay(config, samples):
    """The model after GRPO's steps on a run's logged samples, and each step's loss and gradient norm."""
    algorithm, temperature = config.algorithm, config.rollout.temperature
    model, reference = load(config.model.path), load(config.model.path)
    optimizer, steps = _optimizer(model, config.optimizer), []
    size = config.batch_size * algorithm.num_generations
    for batch in (samples[start : start + size] for start in range(0, len(samples), size)):
        with torch.no_grad():
            for sample in batch:
                ids = sample["prompt_ids"], sample["completion_ids"]
                sample["old"], sample["ref"] = (logprobs(m, *ids, temperature) for m in (model, reference))
                sample["own_advantage"] = _advantage(sample, batch, algorithm.scale_rewards)
        minibatches = [[s for s in batch if s["step"] == step] for step in sorted({s["step"] for s in batch})]
        for minibatch in (minibatches * algorithm.num_iterations)[: config.max_steps - len(steps)]:
            optimizer.zero_grad()
            loss = _loss(model, minibatch, config)
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(
                model.parameters(), config.optimizer.max_grad_norm or torch.inf
            )
            optimizer.step()
            steps.append((loss.item(), norm.item()))
    return model, steps


def _optimizer(model, config):
    groups = [
        {
            "params": [
                p for name, p in model.named_parameters() if (p.ndim > 1 and "bias" not in name) == decays
            ],
            "weight_decay": decays * config.weight_decay,
        }
        for decays in (True, False)
    ]
    if config.name == "sgd":
        return torch.optim.SGD(groups, config.learning_rate)
    return torch.optim.AdamW(groups, config.learning_rate, config.betas, config.eps)


def _advantage(sample, batch, scale):
    if sample["reward"] is None:
        return 0.0
    scored = [s for s in batch if s["reward"] is not None]
    group = [s["reward"] for s in scored if s["group"] == sample["group"]]
    pool = group if scale == "group" else [s["reward"] for s in scored]
    std = statistics.stdev(pool) if len(pool) > 1 else 0
    return (sample["reward"] - statistics.mean(group)) / (1 if scale == "none" else std + 1e-4)


def _loss(model, samples, config):
    algorithm, losses = config.algorithm, []
    for sample in samples:
        new = logprobs(model, sample["prompt_ids"], sample["completion_ids"], config.rollout.temperature)
        ratio, advantage = (new - sample["old"]).exp(), sample["own_advantage"]
        clipped = ratio.clamp(1 - algorithm.epsilon, 1 + (algorithm.epsilon_high or algorithm.epsilon))
        kl = ((sample["ref"] - new).exp() - (sample["ref"] - new) - 1) * ratio
        loss = -torch.min(ratio * advantage, clipped * advantage)
        if config.rollout.dtype == "bfloat16":  # off_policy_correction: auto
            loss = loss * (sample["old"] - torch.tensor(sample["logprobs"])).exp().clamp(
                max=algorithm.importance_cap
            )
        loss = loss + algorithm.beta * kl
        masked = algorithm.mask_truncated_completions and sample["finish_reason"] == "length"
        losses.append(loss[:0] if masked else loss)
    if algorithm.loss_type == "grpo":
        return sum(loss.sum() / max(1, len(loss)) for loss in losses) / len(samples)
    tokens = torch.cat(losses)
    fixed = len(samples) * config.rollout.max_completion_length
    return tokens.sum() / (fixed if algorithm.loss_type == "dr_grpo" else max(1, len(tokens)))


def assert_same_update(found, expected, start, tolerance=1e-4):
    """Every tensor, to `tolerance` of its update's size."""
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        size = (tensor - start[name]).norm()
        assert size > 0, name
        assert (found[name] - tensor).norm() <= tolerance * size, name


def weights(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


@contextmanager
def counted_tokens():
    """In this process, the tokens of each pass through a model's first layer."""
    passes = []

    def count(module, args):
        # A model's first reading probes a layer that has no weights.
        is_layer = type(module).__name__.endswith("DecoderLayer") and not args[0].is_meta
        if is_layer and any(getattr(block, "layer_idx", None) == 0 for block in module.children()):
            passes.append(args[0].shape[:-1].numel())

    with torch.nn.modules.module.register_module_forward_pre_hook(count):
        yield passes

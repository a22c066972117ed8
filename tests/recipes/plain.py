"""PPO and online DPO, written out plainly on stock transformers. They retrace a run from its logged samples."""

import torch
import torch.nn.functional as F
import transformers


def language_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def value_model(folder):
    return transformers.AutoModelForSequenceClassification.from_pretrained(folder, dtype=torch.float32).eval()


def actions(sample):
    """The positions whose next token the model chose, and those tokens."""
    ids = sample["completion_ids"]
    indices = [i for i, own in enumerate(sample.get("tool_mask", [1] * len(ids))) if own]
    return [len(sample["prompt_ids"]) - 1 + i for i in indices], [ids[i] for i in indices]


def logprobs_and_entropies(model, sample, temperature):
    if "sequences" in sample:  # an agent's episode
        parts = [logprobs_and_entropies(model, each, temperature) for each in sample["sequences"]]
        return tuple(map(torch.cat, zip(*parts, strict=True)))
    positions, tokens = actions(sample)
    logits = model(torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])).logits[0, positions]
    distribution = torch.distributions.Categorical(logits=logits / temperature)
    return distribution.log_prob(torch.tensor(tokens)), distribution.entropy()


def values(critic, sample):
    if "sequences" in sample:
        return torch.cat([values(critic, each) for each in sample["sequences"]])
    hidden = critic.base_model(
        torch.tensor([sample["prompt_ids"] + sample["completion_ids"]])
    ).last_hidden_state
    return critic.score(hidden[0, actions(sample)[0]])[:, 0]


def stepper(model, config):
    if config.name == "sgd":
        optimizer = torch.optim.SGD(model.parameters(), config.learning_rate)
    else:
        optimizer = torch.optim.AdamW(model.parameters(), config.learning_rate, config.betas, config.eps, 0.0)

    def step(loss):
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), config.max_grad_norm or torch.inf)
        optimizer.step()
        return loss.item()

    return step


def chunks(items, size):
    return [items[start : start + size] for start in range(0, len(items), size)]


def is_kept(sample, algorithm):
    masked = algorithm.mask_truncated_completions and sample["finish_reason"] == "length"
    return sample["reward"] is not None and not masked


def discounted(terms, factor):
    decay = factor ** torch.arange(len(terms))
    return torch.stack([terms[t:] @ decay[: len(terms) - t] for t in range(len(terms))])


def ppo(config, samples, critic=None):
    """The policy, the critic, and for each step the losses of the two and the explained variance."""
    a, temperature, losses = config.algorithm, config.rollout.temperature, []
    policy, reference = language_model(config.model.path), language_model(config.model.path)
    critic = critic or value_model(config.roles.critic.model.path)
    step_policy = stepper(policy, config.optimizer)
    step_critic = stepper(critic, config.roles.critic.optimizer or config.optimizer)
    for batch in chunks(samples, config.batch_size * a.num_generations):
        kept, is_warm = [sample for sample in batch if is_kept(sample, a)], len(losses) >= a.critic_warmup
        with torch.no_grad():
            for s in kept:
                s["old"], s["values"] = logprobs_and_entropies(policy, s, temperature)[0], values(critic, s)
                rewards = -a.beta * (s["old"] - logprobs_and_entropies(reference, s, temperature)[0])
                rewards[-1] += s["reward"]
                s["rewards"], s["earned"] = rewards, discounted(rewards, a.gamma)
            misses = torch.cat([s["earned"] - s["values"] for s in kept])
            offset = misses.mean() if a.center_values else 0.0
            explained = 1 - misses.var() / torch.cat([s["earned"] for s in kept]).var()
            for s in kept:
                s["values"] = s["values"] + offset
                deltas = s["rewards"] + a.gamma * F.pad(s["values"][1:], (0, 1)) - s["values"]
                s["gae"] = discounted(deltas, a.gamma * a.lam)
        every = torch.cat([s["gae"] for s in kept])
        for minibatch in chunks(batch, len(batch) // a.num_minibatches) * a.num_iterations:
            part = [sample for sample in minibatch if is_kept(sample, a)]
            old, old_values, gae = (torch.cat([s[name] for s in part]) for name in ("old", "values", "gae"))
            outputs = [logprobs_and_entropies(policy, s, temperature) for s in part]
            new, entropies = (torch.cat(column) for column in zip(*outputs, strict=True))
            ratio, advantages = (new - old).exp(), (gae - every.mean()) / (every.var() + 1e-8).sqrt()
            gains = torch.min(ratio * advantages, ratio.clamp(1 - a.epsilon, 1 + a.epsilon) * advantages)
            found, returns = torch.cat([values(critic, s) for s in part]) + offset, gae + old_values
            near = old_values + (found - old_values).clamp(-a.cliprange_value, a.cliprange_value)
            errors = torch.max((found - returns) ** 2, (near - returns) ** 2)
            policy_loss = -gains.mean() - a.entropy_coef * entropies.mean()
            critic_loss = step_critic(a.vf_coef * errors.mean() / 2) / a.vf_coef  # as TRL weights it
            losses.append((step_policy(policy_loss) if is_warm else 0.0, critic_loss, explained.item()))
    return policy, critic, losses


def online_dpo(config, samples):
    """The policy, and each step's loss."""
    a, temperature, losses = config.algorithm, config.rollout.temperature, []
    policy, reference = language_model(config.model.path), language_model(config.model.path)
    step = stepper(policy, config.optimizer)

    def gain(sample):
        ours, theirs = (logprobs_and_entropies(m, sample, temperature)[0].sum() for m in (policy, reference))
        return ours - theirs.detach()

    for batch in chunks(chunks(samples, a.num_generations), config.batch_size):
        for minibatch in chunks(batch, len(batch) // a.num_minibatches) * a.num_iterations:
            margins = []
            for group in ([s for s in group if is_kept(s, a)] for group in minibatch):
                rewards = [s["reward"] for s in group]
                if len(set(rewards)) > 1:
                    chosen, rejected = group[rewards.index(max(rewards))], group[rewards.index(min(rewards))]
                    margins.append(gain(chosen) - gain(rejected))
            losses.append(step(-F.logsigmoid(a.beta * torch.stack(margins)).mean()))
    return policy, losses

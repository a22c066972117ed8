from collections import deque


def flow(groups, context):
    """REINFORCE against a trained judge's guess, with two earlier samples replayed."""
    fresh = [sample for group in groups for sample in group]
    memory = context.state.setdefault("memory", deque(maxlen=6))
    samples = fresh + context.random.sample(list(memory), min(2, len(memory)))
    for _ in range(2):
        context.step(samples, lambda values, sample: (values - sample.reward).square(), "judge")
    for sample, values in zip(fresh, context.forward(fresh, "judge"), strict=True):
        sample.advantage = sample.reward - values.mean().item()
    context.step(samples, lambda logprobs, sample: -sample.advantage * (logprobs - sample.logprobs).exp())
    memory.extend(fresh)

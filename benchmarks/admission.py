"""Simulates the sampler's scheduler under a small KV cache, with no model, and counts its work.

    python benchmarks/admission.py

`Tokens` is the tokens computed, over those that a cache with room for everything needs.
"""

import random

from syncline.rollout.branches import Branch
from syncline.rollout.pages import PAGE_TOKENS, PagePool
from syncline.rollout.scheduler import Scheduler

GROUPS, GROUP_SIZE = 32, 8
# The tokens of a prompt, max_new_tokens, and how long a completion would be with no limit.
CASES = {
    "all reach the limit": (60, 256, lambda rng: 256),
    "varied, some reach it": (60, 256, lambda rng: 1 + int(rng.lognormvariate(5, 0.6))),
    "all far short of it": (60, 2048, lambda rng: 1 + int(rng.lognormvariate(4, 0.5))),
    "long prompts": (1000, 128, lambda rng: 1 + int(rng.lognormvariate(4, 0.6))),
}


def simulate(case: str, cache_tokens: int) -> tuple[int, int, int]:
    """Tokens computed, passes and pre-emptions."""
    prompt, limit, draw_length = CASES[case]
    rng, scheduler = random.Random(0), Scheduler(PagePool(cache_tokens // PAGE_TOKENS))
    ends = [prompt + min(limit, draw_length(rng)) for _ in range(GROUPS * GROUP_SIZE)]
    for group in range(GROUPS):
        samples = list(range(group * GROUP_SIZE, (group + 1) * GROUP_SIZE))
        scheduler.waiting.append(
            Branch([-1 - group] * prompt, samples, prompt_tokens=prompt, longest=prompt + limit)
        )
    tokens = passes = 0
    while scheduler:
        planned = scheduler.next_pass()
        tokens, passes = tokens + planned.tokens, passes + 1
        ready = [span.branch for span in planned.spans if span.reaches_end]
        scheduler.advance(
            {b: [(each, [each]) for each in b.samples if len(b.tokens) + 1 < ends[each]] for b in ready}
        )
    return tokens, passes, scheduler.preemptions


if __name__ == "__main__":
    print(f"| Completions | Cache | Tokens | Passes | Pre-emptions |\n{'|---' * 5}|")
    for name in CASES:
        least = simulate(name, 10**7)[0]
        for size in (2400, 8000, 24000):
            tokens, passes, preemptions = simulate(name, size)
            print(f"| {name} | {size:,} | {tokens / least:.2f}x | {passes:,} | {preemptions} |")

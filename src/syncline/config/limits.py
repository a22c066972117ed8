"""The most that a config's numbers may be. Each limit is far above real use, and catches a slip of a few zeros."""

import math
from typing import Any

MOST_RANKS = 16_384
MOST_COMPLETIONS = 4_000_000  # held at once
MOST_PIPELINE_PASSES = 65_536  # micro-batches times stages
MOST_WHOLE = 10**12  # of any whole number that isn't listed

# By a key's last name, in whichever section it is.
LIMITS = {
    name: most
    for most, names in {
        1_024: "pp chunks workers max_staleness max_draw_batches dim dims",
        4_096: "rank num_iterations max_concurrency",
        MOST_RANKS: "dp tp ep group_size",
        65_536: "num_generations num_micro_batches num_slots groups",
        1_000_000: "batch_size epochs timeout_s bucket_mb",
        10_000_000: "max_completion_length max_length top_k kv_cache_mb",
        2**128: "seed",
    }.items()
    for name in names.split()
}


def within_limit(name: str, value: Any) -> Any:
    for number in value if isinstance(value, list | tuple) else [value]:
        is_limited = type(number) is int or (type(number) is float and name in LIMITS)
        if is_limited and number > (most := LIMITS.get(name, MOST_WHOLE)):
            raise ValueError(f"is over the limit. Use {most:,} or less")
    return value


def require_product(factors: dict[str, int], most: int, what: str) -> None:
    if (product := math.prod(factors.values())) > most:
        terms = " times ".join(f"{key}={factor}" for key, factor in factors.items() if factor > 1)
        raise ValueError(f"{terms} is {product:,} {what}, over the limit of {most:,}. Lower one.")

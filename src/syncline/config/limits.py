"""The most that a config's numbers may be. Only one that costs memory has a low limit: others may mean "no end"."""

import math
from typing import Any

MOST_RANKS = 16_384
MOST_COMPLETIONS = 4_000_000  # held at once
MOST_PIPELINE_PASSES = 65_536  # micro-batches times stages
MOST_WHOLE = 2**128  # of any whole number that isn't listed

# By a key's last name, in whichever section it is.
LIMITS = {
    name: most
    for most, names in {
        1_024: "pp chunks workers dim dims",
        4_096: "rank num_iterations",
        MOST_RANKS: "dp cp tp ep group_size",
        65_536: "num_generations num_micro_batches num_slots groups",
        1_000_000: "batch_size bucket_mb",
        MOST_WHOLE: "epochs",
    }.items()
    for name in names.split()
}
# These mean "no end" by then. A greater value counts as this one, as sockets and tensors would overflow.
CEILINGS = {
    "timeout_s": 1e9,
    "wait_s": 1e9,
    "top_k": 10**9,
    "max_completion_length": 10**12,
    "kv_cache_mb": 1e12,
}


def within_limit(name: str, value: Any) -> Any:
    if name in CEILINGS and type(value) in (int, float):
        return min(value, CEILINGS[name])
    for number in value if isinstance(value, list | tuple) else [value]:
        is_limited = type(number) is int or (type(number) is float and name in LIMITS)
        if is_limited and number > (most := LIMITS.get(name, MOST_WHOLE)):
            raise ValueError(f"is over the limit. Use {most:,} or less")
    return value


def require_product(factors: dict[str, int], most: int, what: str) -> None:
    if (product := math.prod(factors.values())) > most:
        terms = " times ".join(f"{key}={factor}" for key, factor in factors.items() if factor > 1)
        raise ValueError(f"{terms} is {product:,} {what}, over the limit of {most:,}. Lower one.")

"""The least time that a GRPO step of a Llama can take in float32, at this machine's best measured rates.

Each distinct prefix of a step's samples is computed once: the products with the weights, attention over the
tokens before it, and the head where the next token was sampled. Prompts are bound by those operations. A decoding
pass takes the longer of its operations and of reading the weights and each distinct key and value. The update is
three times the operations of the samples that have an advantage, and AdamW's reads and writes.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

ADAMW_BYTES = 7 * 4  # for each weight: it and its two moments are read and written, and its gradient is read


class Rates(NamedTuple):
    flops: float
    bandwidth: float  # bytes read in a second

    @classmethod
    def measure(cls) -> "Rates":
        """Large products through both of torch's CPU back ends, and reads of far more than the caches hold."""
        import torch

        flops = 0.0
        for size in (1024, 2048):
            dense = torch.randn(size, size)
            operands = (dense, dense.to_mkldnn()) if torch.backends.mkldnn.is_available() else (dense,)
            products = [partial(torch.nn.functional.linear, each, dense) for each in operands]
            products.append(partial(torch.mm, dense.T, dense.clone()))
            flops = max(flops, 2 * size**3 / least_seconds(products))
        block = torch.ones(2**17, 1024)
        return cls(flops, block.nbytes / least_seconds([block.sum, partial(block.mv, block[0])]))


def least_seconds(calls: list[Callable[[], Any]]) -> float:
    times = []
    for call in calls * 5:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times)


@dataclass(frozen=True)
class Sizes:
    """Counts of numbers, over all layers."""

    body: int  # weights that every token is multiplied by
    head: int
    queries: int  # of a token
    cached: int  # a token's keys and values

    @classmethod
    def of(cls, model: str) -> "Sizes":
        import transformers

        config = transformers.AutoConfig.from_pretrained(model)
        layers, width = config.num_hidden_layers, config.hidden_size
        queries = layers * config.num_attention_heads * config.head_dim
        cached = 2 * layers * config.num_key_value_heads * config.head_dim
        body = width * (2 * queries + cached + 3 * layers * config.intermediate_size)
        return cls(body, width * config.vocab_size, queries, cached)


class Prefix(NamedTuple):
    length: int
    new_tokens: int  # how many of its tokens were sampled, which is the decoding pass that computes it
    needs_head: bool

    def flop(self, sizes: Sizes) -> int:
        return 2 * (sizes.body + self.needs_head * sizes.head) + 4 * sizes.queries * self.length


def distinct_prefixes(samples: list[dict[str, Any]]) -> list[Prefix]:
    """Those that have a token after them."""
    numbers: dict[tuple[int, int], int] = {}  # (the number of the prefix before, the last token) -> its own
    prefixes: dict[int, Prefix] = {}
    for sample in samples:
        number, prompt = -1, len(sample["prompt_ids"])
        for length, token in enumerate([*sample["prompt_ids"], *sample["completion_ids"]][:-1], 1):
            number = numbers.setdefault((number, token), len(numbers))
            if length >= prompt or number not in prefixes:
                prefixes[number] = Prefix(length, max(0, length - prompt), length >= prompt)
    return list(prefixes.values())


def sampling_seconds(samples: list[dict[str, Any]], sizes: Sizes, rates: Rates) -> float:
    seconds, prefixes = 0.0, distinct_prefixes(samples)
    for index in {prefix.new_tokens for prefix in prefixes}:
        flop = sum(prefix.flop(sizes) for prefix in prefixes if prefix.new_tokens == index)
        unfinished = [
            sample | {"completion_ids": sample["completion_ids"][: index + 1]}
            for sample in samples
            if len(sample["completion_ids"]) > index
        ]
        read = 4 * (sizes.body + sizes.head + sizes.cached * len(distinct_prefixes(unfinished)))
        seconds += max(flop / rates.flops, read / rates.bandwidth)
    return seconds


def update_seconds(samples: list[dict[str, Any]], sizes: Sizes, rates: Rates) -> float:
    trained = distinct_prefixes([sample for sample in samples if sample["advantage"]])
    flop = 3 * sum(prefix.flop(sizes) for prefix in trained)
    return flop / rates.flops + ADAMW_BYTES * (sizes.body + sizes.head) / rates.bandwidth


def floor_seconds(samples: list[dict[str, Any]], sizes: Sizes, rates: Rates) -> dict[str, float]:
    """The mean step's, by phase, from the lines of samples.jsonl."""
    steps = defaultdict(list)
    for sample in samples:
        steps[sample["step"]].append(sample)
    return {
        phase: sum(seconds(step, sizes, rates) for step in steps.values()) / len(steps)
        for phase, seconds in {"sample": sampling_seconds, "update": update_seconds}.items()
    }

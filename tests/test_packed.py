"""`PackedBatch` against plain lists, on seeded random batches."""

import pickle
import random
from dataclasses import dataclass
from itertools import accumulate, chain, product
from typing import NamedTuple

import numpy as np

from syncline.packed import TOKEN, PackedBatch, shared_tokens

TOKENS = [0, 1, 255, 256, 65_536, 2**31 - 1]  # few, so that prefixes are shared, and of every width in bytes


class Row(NamedTuple):
    prompt: list
    completion: list
    scored: list
    temperature: float
    bundle: int
    place: int
    weights: list
    note: str


@dataclass
class Batch(PackedBatch):
    weights: np.ndarray
    notes: list


def random_batches():
    for rng in map(random.Random, range(60)):
        rows, sequences, share_of_masks = [], [], rng.choice([0, 0.5, 1])
        for place in range(rng.randint(0, 7)):
            prompt, completion = (rng.choices(TOKENS, k=rng.randint(1, 5)) for _ in range(2))
            is_masked = rng.random() < share_of_masks
            scored = [i for i in range(len(completion)) if not is_masked or rng.random() < 0.6]
            weights = [rng.randint(-9, 9) for _ in scored]
            rows.append(
                Row(prompt, completion, scored, rng.random(), place // 2, place, weights, f"n{place}")
            )
            sequences.append((prompt, completion, scored if is_masked else None))
        more = {"weights": np.array([w for r in rows for w in r.weights]), "notes": [r.note for r in rows]}
        yield rng, rows, Batch.of(sequences, [r.temperature for r in rows], [r.bundle for r in rows], **more)


def unpacked(batch):
    tokens, targets, weights = (iter(a.tolist()) for a in (batch.token_ids, batch.targets, batch.weights))
    rows = []
    for i in range(len(batch)):
        ids = np.frombuffer(batch.prompts[i], TOKEN).tolist(), [next(tokens) for _ in range(batch.lengths[i])]
        scored = [next(targets) for _ in range(batch.target_counts[i])]
        own = batch.temperatures[i], batch.bundles[i], batch.indices[i], [next(weights) for _ in scored]
        rows.append(Row(*ids, scored, *own, batch.notes[i]))
    assert not list(chain(tokens, targets, weights, batch.notes[len(batch) :]))
    return rows


def test_a_batch_holds_its_sequences_and_sums_over_each():
    for _, rows, batch in random_batches():
        assert unpacked(batch) == rows
        assert batch.sample_sums(batch.weights).tolist() == [sum(row.weights) for row in rows]


def test_a_long_prompt_is_sent_once_for_all_its_samples():
    batch = PackedBatch.of([(list(range(10_000)), [index], None) for index in range(32)])
    assert len(pickle.dumps(batch.take(range(16)))) < 1.1 * 4 * 10_000


def test_taking_is_indexing_a_list():
    for rng, rows, batch in random_batches():
        chosen = rng.choices(range(len(rows)), k=rng.randint(0, 2 * len(rows)))
        assert unpacked(taken := batch.take(chosen)) == [rows[i] for i in chosen]
        assert unpacked(taken.within(range(2, 5))) == [rows[i] for i in chosen if 2 <= i < 5]
        firsts = [0, *accumulate(len(row.scored) for row in rows)]
        places = [place for i in chosen for place in range(firsts[i], firsts[i + 1])]
        assert batch.target_places(np.array(chosen, dtype=int)).tolist() == places


def test_inputs_sort_and_share_prefixes_as_their_tokens_do():
    for _, rows, batch in random_batches():
        lists = [(row.prompt + row.completion)[:-1] for row in rows]
        for (a, a_bytes), (b, b_bytes) in product(zip(lists, batch.inputs(), strict=True), repeat=2):
            assert (a_bytes < b_bytes) == (a < b)
            assert shared_tokens(a_bytes, b_bytes) == max(n for n in range(len(a) + 1) if a[:n] == b[:n])

"""The scheduler and the page pool, with a cache whose slots hold the prefix that was written there."""

import random

import pytest

from syncline.rollout import scheduler as scheduling
from syncline.rollout.pages import PAGE_TOKENS, PagePool, pages_for
from syncline.rollout.scheduler import Branch, Scheduler


def run_pass(planned, cache):
    def slot(span, position):
        return span.branch.pages[position // PAGE_TOKENS], position % PAGE_TOKENS

    cache |= {(to, i): cache.get((source, i)) for source, to in planned.copies for i in range(PAGE_TOKENS)}
    writes = [(slot(s, p), s.branch.tokens[: p + 1]) for s in planned.spans for p in range(s.start, s.stop)]
    assert len(dict(writes)) == len(writes) == planned.tokens > 0
    cache |= writes
    for span in planned.spans:
        assert all(cache[slot(span, p)] == span.branch.tokens[: p + 1] for p in range(span.stop))


def run_recurrence(planned, states):
    """A state is the tokens that it has taken in."""
    states |= {to: states[source] for source, to in planned.state_copies}
    assert len({span.branch.state[0] for span in planned.spans}) == len(planned.spans)
    for span in planned.spans:
        assert span.start == 0 or states[span.branch.state[0]] == span.branch.tokens[: span.start]
        states[span.branch.state[0]] = span.branch.tokens[: span.stop]


def simulate(rng, recurrent):
    """Two token values make prefixes, forks and equal pages common. Returns the number of pre-emptions."""
    base, wanted, branches = rng.choices([0, 1], k=40), [], []
    for _ in range(rng.randint(1, 6)):
        prompt = base[: rng.randint(0, 40)] + rng.choices([0, 1], k=rng.randint(1, 9))
        samples = list(range(len(wanted), len(wanted) + rng.randint(1, 5)))
        wanted += [prompt + rng.choices([0, 1], [6, 1], k=rng.randint(1, 25)) for _ in samples]
        branches.append(Branch(prompt, samples))
    pool = PagePool(pages_for(max(map(len, wanted))) + rng.choice([0, 1, 4, 12, 100]))
    slots = PagePool(rng.choice([1, 2, 5, 100]) * recurrent)
    scheduler, cache, states, finished = Scheduler(pool, slots), {}, {}, []
    scheduler.waiting.extend(branches)
    for _ in range(5000):
        if not scheduler:
            break
        planned = scheduler.next_pass()
        run_pass(planned, cache)
        if recurrent:
            run_recurrence(planned, states)
        held = {page for branch in scheduler.running for page in branch.pages}
        assert len(held) == pool.capacity - pool.available
        assert max(held) < pool.high_water <= pool.capacity
        successors = {}
        for branch in (span.branch for span in planned.spans if span.reaches_end):
            going_on, length = {}, len(branch.tokens)
            for sample in branch.samples:
                assert branch.tokens == wanted[sample][:length]
                ends = len(wanted[sample]) == length + 1
                (finished if ends else going_on.setdefault(wanted[sample][length], [])).append(sample)
            successors[branch] = list(going_on.items())
        scheduler.advance(successors)
    assert sorted(finished) == list(range(len(wanted)))
    assert pool.available == pool.capacity
    assert slots.high_water <= slots.available == slots.capacity
    assert pool.match(base) == []
    return scheduler.preemptions


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize(("pass_tokens", "running"), [(1024, 256), (13, 256), (5, 4)])
def test_every_sample_ends_reads_only_its_own_prefix_and_frees_its_pages(
    monkeypatch, pass_tokens, running, recurrent
):
    monkeypatch.setattr(scheduling, "_LEAST_FORK_TOKENS", PAGE_TOKENS)
    monkeypatch.setattr(scheduling, "MAX_PASS_TOKENS", pass_tokens)
    monkeypatch.setattr(scheduling, "MAX_RUNNING_SAMPLES", running)
    assert sum(simulate(random.Random(seed), recurrent) for seed in range(100)) > 20


@pytest.mark.parametrize(("in_pairs", "own"), [(0, 600), (16, 20)])
def test_recurrent_branches_fill_a_common_start_once(in_pairs, own):
    """Even if one pass can't hold them all, or some stay alike a little longer, as a group's samples do."""
    scheduler, start, tokens = Scheduler(PagePool(10_000), PagePool(8)), [0] * 2000, 0
    scheduler.waiting.extend(Branch(start + [1 + i // 2] * in_pairs + [10 + i] * own, [i]) for i in range(8))
    while scheduler:
        planned = scheduler.next_pass()
        tokens += planned.tokens
        scheduler.advance({span.branch: [] for span in planned.spans if span.reaches_end})
    assert tokens == len(start) + 8 * (in_pairs + own)

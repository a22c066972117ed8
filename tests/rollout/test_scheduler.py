"""The scheduler and the page pool, with a cache whose slots hold the prefix that was written there."""

import random

import pytest

from syncline.rollout import scheduler as scheduling
from syncline.rollout.branches import Branch
from syncline.rollout.pages import PAGE_TOKENS, PagePool, pages_for
from syncline.rollout.scheduler import Scheduler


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


def run_ahead(rng):
    """As the engine does: the rows of samples that have ended go on writing. Returns the passes that were ahead."""
    base, wanted = rng.choices([0, 1], k=20), []
    scheduler, cache, ahead = Scheduler(pool := PagePool(pages_for(70) + rng.choice([0, 5, 20, 200]))), {}, 0
    for _ in range(rng.randint(1, 5)):
        prompt, first = base[: rng.randint(0, 20)] + rng.choices([0, 1], k=rng.randint(1, 9)), len(wanted)
        wanted += [
            prompt + rng.choices([0, 1], [6, 1], k=rng.randint(1, 40)) for _ in range(rng.randint(1, 4))
        ]
        samples = list(range(first, len(wanted)))
        scheduler.add([(Branch(prompt, samples, prompt_tokens=len(prompt), longest=len(prompt) + 40), [])])
    while scheduler:
        if scheduler.is_settled:
            scheduler.part()
        planned = scheduler.next_pass()
        count = scheduler.reserve_ahead(16) if planned.tokens == len(planned.spans) else 1
        run_pass(planned, cache)
        rows = [(span.branch, span.branch.pages[:], span.stop) for span in planned.spans if span.reaches_end]
        for done in range(1, count + 1):
            goes_on, successors = done < count and scheduler.is_settled, {}
            for branch in (branch for branch, _, _ in rows if branch.filled):
                going_on, length = {}, len(branch.tokens)
                for sample in (each for each in branch.samples if len(wanted[each]) > length + 1):
                    going_on.setdefault(wanted[sample][length], []).append(sample)
                successors[branch] = list(going_on.items())
            scheduler.advance(successors)
            if not goes_on:
                break
            scheduler.fill_ahead()
            for branch, pages, stop in rows:
                index, offset = divmod(stop + done - 1, PAGE_TOKENS)
                cache[pages[index], offset] = branch.tokens[:] if branch.filled else "left over"
            ahead += 1
        for branch in scheduler.running * (count > 1):
            scheduler.trim(branch)
            assert len(branch.pages) == pages_for(branch.filled)
            for at in range(branch.filled):
                assert cache[branch.pages[at // PAGE_TOKENS], at % PAGE_TOKENS] == branch.tokens[: at + 1]
    assert pool.available == pool.capacity
    return ahead


@pytest.mark.parametrize("pass_tokens", [1024, 8])
def test_passes_that_run_ahead_write_only_to_their_own_pages_and_give_the_rest_back(monkeypatch, pass_tokens):
    monkeypatch.setattr(scheduling, "MAX_PASS_TOKENS", pass_tokens)
    assert sum(run_ahead(random.Random(seed)) for seed in range(60)) > 1000


def test_samples_that_part_before_their_prompts_last_token_write_to_no_common_page():
    scheduler, length = Scheduler(PagePool(1000)), scheduling.MAX_PASS_TOKENS + 1
    scheduler.add([(Branch([1] * length, [0, 1], longest=length + 50), [])])
    scheduler.next_pass()
    scheduler.part()
    spans = scheduler.next_pass().spans
    assert scheduler.reserve_ahead(16) == 16
    one, other = (set(span.branch.pages[span.start // PAGE_TOKENS :]) for span in spans)
    assert not one & other


def converse(rng, recurrent, spare_pages):
    """Sessions of a few turns, some of which rewrite their past. Returns the tokens computed, and those needed."""
    pool, slots = PagePool(pages_for(150) + spare_pages), PagePool((1 + spare_pages // 10) * recurrent)
    scheduler, cache, states, computed, needed = Scheduler(pool, slots), {}, {}, 0, 0
    talks = {key: [0] * 20 + rng.choices([0, 1], k=rng.randint(0, 2)) for key in range(rng.randint(1, 6))}
    turns, due, left = dict.fromkeys(talks, 4), set(talks), {}
    while turns:
        starting = [key for key in sorted(due) if rng.random() < 0.5]
        for key in starting:
            before = scheduler.kept[key].tokens if key in scheduler.kept else []
            talks[key] += rng.choices([0, 1], k=rng.randint(0, 20))
            if spare_pages < 1000 and rng.random() < 0.3:
                talks[key][rng.randrange(len(talks[key])) :] = rng.choices([0, 1], k=rng.randint(1, 5))
            left[key] = rng.randint(1, 10)
            needed += len(talks[key]) - len(before) + left[key] - 1
        alike = {tuple(talks[key]): [k for k in starting if talks[k] == talks[key]] for key in starting}
        scheduler.add(
            (Branch(list(tokens), keys, prompt_tokens=len(tokens), longest=len(tokens) + 10), keys)
            for tokens, keys in alike.items()
        )
        due -= set(starting)
        if spare_pages < 1000 and rng.random() < 0.02:
            scheduler.preempt_all()
            assert (pool.available, slots.available) == (pool.capacity, slots.capacity)
            cache, states = {}, {}
        if not scheduler:
            continue
        planned, successors = scheduler.next_pass(), {}
        run_pass(planned, cache)
        if recurrent:
            run_recurrence(planned, states)
        computed += planned.tokens
        for branch in (span.branch for span in planned.spans if span.reaches_end):
            going_on = {}
            for key in branch.samples:
                assert branch.tokens == talks[key]
                talks[key].append(rng.choices([0, 1], [6, 1])[0])
                left[key] -= 1
                if left[key]:
                    going_on.setdefault(talks[key][-1], []).append(key)
                elif turns[key] > 1:
                    scheduler.keep(key, branch)
                    turns[key] -= 1
                    due.add(key)
                else:
                    del turns[key]
            successors[branch] = list(going_on.items())
        scheduler.advance(successors)
    assert (pool.available, slots.available) == (pool.capacity, slots.capacity)
    return computed, needed


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("pass_tokens", [1024, 13])
def test_a_turn_reads_only_its_own_prefix_whatever_its_session_kept(monkeypatch, pass_tokens, recurrent):
    monkeypatch.setattr(scheduling, "_LEAST_FORK_TOKENS", PAGE_TOKENS)
    monkeypatch.setattr(scheduling, "MAX_PASS_TOKENS", pass_tokens)
    for seed in range(20):
        for spare_pages in (0, 12, 40):
            converse(random.Random(seed), recurrent, spare_pages)
        computed, needed = converse(random.Random(seed), recurrent, 1000)
        assert computed <= needed


def test_a_small_cache_is_kept_busy_with_few_tokens_computed_twice():
    rng, scheduler, prompt, limit = random.Random(0), Scheduler(PagePool(500)), 40, 200
    lengths = [min(limit, 2 + int(rng.lognormvariate(4.8, 0.5))) for _ in range(256)]
    groups = ([*range(first, first + 8)] for first in range(0, 256, 8))
    scheduler.add(
        (Branch([-1 - each[0]] * prompt, each, prompt_tokens=prompt, longest=prompt + limit), [])
        for each in groups
    )
    tokens, used = 0, []
    while scheduler:
        planned = scheduler.next_pass()
        tokens += planned.tokens
        used += [1 - scheduler.pool.available / 500] * bool(scheduler.waiting)
        ready = [span.branch for span in planned.spans if span.reaches_end]
        scheduler.advance(
            {b: [(i, [i]) for i in b.samples if b.progress.sampled + 1 < lengths[i]] for b in ready}
        )
    assert tokens < 1.15 * (sum(lengths) + 32 * prompt)
    assert sum(used) / len(used) > 0.7


def test_a_pass_looks_at_no_more_of_a_long_queue_than_of_a_short_one(monkeypatch):
    def looks(queued):
        scheduler = Scheduler(PagePool(500))
        scheduler.add((Branch([i] * 20, [i], prompt_tokens=20, longest=40), []) for i in range(queued))
        seen.clear()
        for _ in range(50):
            ready = [span.branch for span in scheduler.next_pass().spans if span.reaches_end]
            scheduler.advance({b: [(1, b.samples)] if b.progress.sampled < 9 else [] for b in ready})
        return len(seen)

    seen = set()
    monkeypatch.setattr(
        Branch, "__getattribute__", lambda self, name: seen.add(self) or object.__getattribute__(self, name)
    )
    assert looks(2000) == looks(4000) < 2000


def test_sessions_give_way_before_a_running_sample_does():
    scheduler = Scheduler(PagePool(10))
    scheduler.add((Branch([key] * 3 * PAGE_TOKENS, [key]), []) for key in range(2))
    for span in scheduler.next_pass().spans:
        scheduler.keep(span.branch.samples[0], span.branch)
    scheduler.advance({branch: [] for branch in scheduler.running})
    scheduler.add([(branch := Branch([7], [7], prompt_tokens=1, longest=10 * PAGE_TOKENS), [])])
    kept = []
    while len(branch.tokens) < branch.longest:
        scheduler.next_pass()
        scheduler.advance({branch: [(7, [7])]})
        kept.append(list(scheduler.kept))
    assert kept == [[0, 1]] * 4 * PAGE_TOKENS + [[0]] * 3 * PAGE_TOKENS + [[]] * (3 * PAGE_TOKENS - 1)
    assert scheduler.preemptions == 0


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

import random
from collections import Counter

import numpy as np
import pytest

from syncline.shards.box import Box, ShardSpec, split_evenly
from syncline.shards.planner import PlanError, cut, plan

SEEDS = range(200)


def index(box):
    return tuple(map(slice, box.start, box.stop))


def random_shape(rng):
    return tuple(rng.randint(1, 9) for _ in range(rng.randint(0, 3)))


def random_box(rng, shape):
    edges = [sorted(rng.sample(range(size + 1), 2)) for size in shape]
    return Box(tuple(a for a, _ in edges), tuple(b for _, b in edges))


def random_tiling(rng, box, depth=3):
    """Disjoint boxes that fill `box` and need not form a grid. Some are empty."""
    if not depth or not box.shape or rng.random() < 0.2:
        return [box]
    dim = rng.randrange(len(box.shape))
    at = rng.randint(box.start[dim], box.stop[dim])
    halves = range(box.start[dim], at), range(at, box.stop[dim])
    return [tile for half in halves for tile in random_tiling(rng, box.along(dim, half), depth - 1)]


def random_layouts(seed):
    rng = random.Random(seed)
    sources = [[] for _ in range(rng.randint(1, 5))]
    targets = [[] for _ in range(rng.randint(1, 5))]
    shapes = {f"t{number}": random_shape(rng) for number in range(4)}
    for name, shape in shapes.items():
        for box in random_tiling(rng, Box.whole(shape)):
            for holder in rng.sample(sources, rng.randint(1, len(sources))):
                holder.append(ShardSpec(name, shape, box))
        for holder in targets:
            holder.extend(ShardSpec(name, shape, random_box(rng, shape)) for _ in range(rng.randint(0, 2)))
    return rng, shapes, sources, targets


@pytest.mark.parametrize("same_holders", [False, True])
def test_each_target_element_is_written_once_by_a_source_that_has_it(same_holders):
    for seed in SEEDS:
        _, shapes, sources, targets = random_layouts(seed)
        writes = [[np.zeros(spec.shape, int) for spec in specs] for specs in targets]
        for source, target, box in plan(sources, targets, same_holders=same_holders):
            giver, taker = sources[source.holder][source.shard], targets[target.holder][target.shard]
            held = np.zeros(shapes[giver.name], bool)
            held[index(giver.box)] = True
            assert giver.name == taker.name and box.numel and held[index(box)].all(), seed
            writes[target.holder][target.shard][index(box)] += 1
        for specs, counts in zip(targets, writes, strict=True):
            for spec, count in zip(specs, counts, strict=True):
                wanted = np.zeros(spec.shape, int)
                wanted[index(spec.box)] = 1
                assert np.array_equal(count, wanted), seed


def test_a_holder_takes_from_itself_whatever_it_has():
    for seed in SEEDS:
        _, _, sources, _ = random_layouts(seed)
        moves = plan(sources, sources, same_holders=True)
        assert moves and all(move.source.holder == move.target.holder for move in moves), seed


def test_a_gap_is_refused():
    for seed in SEEDS:
        rng, _, sources, _ = random_layouts(seed)
        lost = rng.choice([spec for specs in sources for spec in specs if spec.box.numel])
        holed = [[spec for spec in specs if spec != lost] for specs in sources]
        with pytest.raises(PlanError, match=f"{lost.name}: no source holds"):
            plan(holed, [[lost._replace(box=Box.whole(lost.shape))]])


def test_an_overlap_is_refused():
    refused = 0
    for seed in SEEDS:
        rng, shapes, sources, targets = random_layouts(seed)
        extra = ShardSpec("t0", shapes["t0"], random_box(rng, shapes["t0"]))
        if not any(extra in specs for specs in sources):
            with pytest.raises(PlanError, match="t0: .* overlap"):
                plan([*sources, [extra]], targets)
            refused += 1
    assert refused > len(SEEDS) // 3


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (ShardSpec("w", (6, 4), Box.whole((6, 4))), "the source has shape"),
        (ShardSpec("w", (4, 6), Box((0, 0), (5, 6))), "not inside"),
        (ShardSpec("v", (4, 6), Box.whole((4, 6))), "no source holds this tensor"),
    ],
)
def test_a_target_that_is_not_part_of_a_source_tensor_is_refused(target, message):
    with pytest.raises(PlanError, match=message):
        plan([[ShardSpec("w", (4, 6), Box.whole((4, 6)))]], [[target]])


def test_replicas_share_the_sending():
    whole = Box.whole((12, 8))
    replica = [ShardSpec(f"t{number}", (12, 8), whole) for number in range(10)]
    thirds = [[s._replace(box=whole.along(0, split_evenly(12, 3, i))) for s in replica] for i in range(3)]
    sent = Counter()
    for move in plan([replica] * 4, thirds):
        sent[move.source.holder] += move.box.numel
    assert sorted(sent.values()) == [7 * 32, 7 * 32, 8 * 32, 8 * 32]


def test_cut_tiles_a_box_with_small_pieces():
    for seed in SEEDS:
        rng = random.Random(seed)
        shape = random_shape(rng)
        box, limit = random_box(rng, shape), rng.randint(1, 40)
        count = np.zeros(shape, int)
        pieces = cut(box, limit)
        for piece in pieces:
            assert 0 < piece.numel <= limit, seed
            count[index(piece)] += 1
        assert (count[index(box)] == 1).all() and count.sum() == box.numel, seed
        assert len(pieces) <= 4 * box.numel / limit + 1, seed


def test_cut_keeps_rows_whole_where_they_fit():
    assert cut(Box((2, 1), (7, 5)), 9) == [Box((2, 1), (4, 5)), Box((4, 1), (6, 5)), Box((6, 1), (7, 5))]

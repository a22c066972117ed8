import pytest
import torch
import torch.nn.functional as F

from syncline.packed import PackedBatch
from syncline.trainer.tree import TILE_TOKENS, Tree
from tests import stock

CPU = torch.device("cpu")


def pack(sequences):
    return Tree(PackedBatch.of(sequences)).pack(CPU)


def prefixes_of(packed):
    """In depth-first order, a token's parent is the last token one position before it."""
    path, prefixes = (), []
    for token, position in zip(packed.token_ids.tolist(), packed.positions.tolist(), strict=True):
        prefixes.append(path := (*path[:position], token))
    return prefixes


@pytest.mark.parametrize("seed", range(3))
def test_each_prefix_is_packed_once_and_predicts_its_own_successor(seed):
    examples = stock.ragged_examples(seed=seed)
    packed, (targets,) = pack(stock.sequences(examples))
    prefixes, sequences = prefixes_of(packed), [e.prompt_ids + e.completion_ids for e in examples]
    assert sorted(prefixes) == sorted({tuple(ids[:n]) for ids in sequences for n in range(1, len(ids))})
    scored = zip(targets.positions[targets.rows].tolist(), targets.token_ids.tolist(), strict=True)
    expected = [
        e.prompt_ids + e.completion_ids[: n + 1] for e in examples for n in range(len(e.completion_ids))
    ]
    assert [[*prefixes[index], token] for index, token in scored] == expected
    assert len(targets.positions) == len({tuple(ids[:-1]) for ids in expected})  # the head runs nowhere else


@pytest.fixture
def in_tiles(monkeypatch):
    monkeypatch.setattr("syncline.trainer.flash.fits", lambda query, cap: False)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("window", [None, 1, 7])
def test_a_token_sees_its_ancestors_and_nothing_else(window, tiled, request):
    if tiled:
        request.getfixturevalue("in_tiles")
    packed, _ = pack(stock.sequences(stock.ragged_examples(groups=8, longest=40)))
    prefixes = prefixes_of(packed)
    assert len(prefixes) > 2 * TILE_TOKENS
    sees = [[a[: len(b)] == b and len(a) - len(b) < (window or len(a)) for b in prefixes] for a in prefixes]
    torch.manual_seed(0)
    inputs = [torch.randn(*heads, len(prefixes), 4, requires_grad=True) for heads in [(2, 3), (2,), (2,)]]
    query, key, value = inputs
    found = packed.attention(0, *inputs, 0.5, window)
    expected = F.scaled_dot_product_attention(
        query, key[:, None], value[:, None], torch.tensor(sees), scale=0.5
    )
    torch.testing.assert_close(found, expected)
    grad = torch.randn_like(found)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, grad) for y in (found, expected)), rtol=1e-4, atol=1e-5
    )


def test_attention_work_grows_with_the_batch_and_not_with_its_square(monkeypatch, in_tiles):
    attend, pairs = F.scaled_dot_product_attention, []

    def counting(query, key, *args, **kwargs):
        pairs[-1] += query.shape[-2] * key.shape[-2]
        return attend(query, key, *args, **kwargs)

    monkeypatch.setattr(F, "scaled_dot_product_attention", counting)
    for samples in (10, 100):
        packed, _ = pack([([0] * 20, [i] * 100, None) for i in range(samples)])
        keys = torch.zeros(1, len(packed.token_ids), 2)
        pairs.append(0)
        packed.attention(0, keys[None], keys, keys, 1.0, None)
    assert 0 < pairs[1] < 12 * pairs[0]


def test_attention_over_4096_tokens_keeps_only_its_inputs_for_the_backward_pass(in_tiles):
    packed, _ = pack([([0], [1] * 4096, None)])
    keys, kept = torch.zeros(1, 4096, 2, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.numel()), lambda _: None):
        packed.attention(0, keys[None], keys, keys, 1.0, None)
    assert sum(kept) == 3 * keys.numel()

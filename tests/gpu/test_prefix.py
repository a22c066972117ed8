"""A prefix that runs once for several micro-batches, through a GPU's kernels."""

import pytest

from syncline.trainer import flash
from tests import ranks
from tests.gpu.test_models import WIDE
from tests.models.families import TINY
from tests.trainer.test_prefix import EXAMPLES, assert_shares_prefixes, expected, start


@pytest.mark.parametrize("recompute", ["false", "auto"])
@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3", {}),
        ("mistral", {}),
        ("qwen3_5_text", {"linear_key_head_dim": 32, "linear_value_head_dim": 32}),
    ],
)
def test_bfloat16_stays_near_stock(tiny_model, family, changes, recompute, monkeypatch):
    monkeypatch.setattr(flash, "GATHERED_TOKENS", 200)
    folder = tiny_model(family, **TINY[family] | WIDE | changes)
    with start(folder, f"activation_checkpointing={recompute}", "device=cuda") as run:
        assert_shares_prefixes(run)
        ranks.assert_shards_match(run.gradients(EXAMPLES), expected(folder)[1], tolerance=0.15)

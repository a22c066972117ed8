"""What can be checked of the GPU path without a GPU."""

import pytest
import torch

from syncline.sampling import Request, Sampling
from tests import ranks, stock
from tests.models.families import TINY

EXAMPLES = stock.ragged_examples(groups=2)
REQUESTS = [Request(example.prompt_ids, 4, key) for key, example in enumerate(EXAMPLES)]


@pytest.mark.parametrize("family", ["qwen3", "gemma2", "mixtral"])
def test_no_tensor_is_made_on_the_default_device(tiny_model, family):
    """A tensor that doesn't name its device is then a meta tensor, and can't meet a real one."""
    found = []
    for default in ("cpu", "meta"):
        with ranks.start(tiny_model(family, **TINY[family]), "dtype=bfloat16") as run, torch.device(default):
            update = run.step(EXAMPLES, 0.01)
            run.sync(1)
            sampled = run.generate(REQUESTS, Sampling(top_p=0.9))
            found.append(
                (update, [(c.token_ids.tolist(), c.logprobs.tolist(), c.entropies.tolist()) for c in sampled])
            )
    assert found[0] == found[1]

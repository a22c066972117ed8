"""The keys that have the trainer repeat the sampler's choices."""

from syncline.config.algorithm.common import CommonKeys
from syncline.config.fields import Auto


class ReplayKeys(CommonKeys):
    """What every algorithm that samples reads."""

    replay_sampling_mask: bool | Auto = "auto"
    """[Normalise log-probs](replay.md#the-sampling-mask) over the tokens that top-k and top-p kept. `auto`: if they cut
    any, and the sampler can report them."""
    replay_routing: bool | Auto = "auto"
    """Train with [the experts that the sampler chose](replay.md#routing). `auto`: if it can report them."""

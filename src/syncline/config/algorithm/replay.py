"""The keys that have the trainer repeat the sampler's choices."""

from syncline.config.algorithm.common import CommonKeys


class ReplayKeys(CommonKeys):
    """What every algorithm that samples reads."""

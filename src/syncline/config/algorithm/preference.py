"""The keys of DPO's and KTO's losses."""

from syncline.config.algorithm.common import CommonKeys


class PairKeys(CommonKeys):
    """What DPO and online DPO read."""


class KtoKeys(CommonKeys):
    """What KTO reads."""

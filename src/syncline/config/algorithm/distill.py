"""The keys of distillation."""

from syncline.config.algorithm.common import CommonKeys


class DistillKeys(CommonKeys):
    """What distillation reads."""

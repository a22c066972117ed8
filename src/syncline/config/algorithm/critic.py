"""The keys of PPO's advantages and of its critic's loss."""

from syncline.config.algorithm.common import CommonKeys, Share
from syncline.config.fields import NonNegative


class CriticKeys(CommonKeys):
    gamma: Share = 1.0
    """PPO's discount for each token."""
    lam: Share = 0.95
    """The lambda of PPO's advantage estimate (GAE)."""
    cliprange_value: NonNegative = 0.2
    """PPO's critic gains nothing by moving a value further than this within a batch."""

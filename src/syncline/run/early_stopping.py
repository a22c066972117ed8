"""`eval.early_stopping`: the values that a metric has had, and whether they end the run."""

import math
from collections.abc import Mapping

from pydantic import BaseModel

from syncline.config.outputs import EarlyStopping
from syncline.errors import InputError


class Watched(BaseModel):
    """A checkpoint holds the values and not a count, so that a resume may change `patience` or `threshold`."""

    metric: str | None = None
    values: list[tuple[int, float | None]] = []  # with their steps. None is for one that isn't finite

    def after(self, rule: EarlyStopping | None, step: int, metrics: Mapping[str, float]) -> "Watched":
        if rule is None:
            return Watched()
        values = self.values if rule.metric == self.metric else []
        if rule.metric not in metrics and not values:
            raise InputError(
                f"eval.early_stopping.metric is {rule.metric}, which evaluations don't give. "
                + rule.alternatives(metrics)
            )
        value = metrics.get(rule.metric, math.nan)
        return Watched(metric=rule.metric, values=[*values, (step, value if math.isfinite(value) else None)])

    def verdict(self, rule: EarlyStopping | None) -> str | None:
        """Why the run ends, if it does. As in transformers, a gain within the threshold still raises the best."""
        if rule is None or rule.metric != self.metric:
            return None
        sign, best, best_step, stale = 1 if rule.mode == "max" else -1, -math.inf, None, 0
        for step, value in self.values:
            score = -math.inf if value is None else sign * value
            stale = 0 if score - best > rule.threshold else stale + 1
            if score > best:
                best, best_step = score, step
        if stale < rule.patience:
            return None
        margin = f" by more than {rule.threshold:g}" if rule.threshold else ""
        record = "" if best_step is None else f" (its best was {sign * best:.4g}, at step {best_step})"
        return f"{rule.metric} has not improved{margin} in {stale} evaluation{'s' * (stale != 1)}{record}"

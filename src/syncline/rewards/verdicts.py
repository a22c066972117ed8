"""Finds the reward that says whether an answer is right, for an evaluation's accuracy and for pass rates."""

import re
from collections.abc import Mapping, Sequence
from statistics import fmean

from syncline.rewards.loading import Reward, Signature
from syncline.samples import Completion, Group

_A_SHAPING = re.compile(r"(?:^|_)len(?:_|$)|length|penal|punish", re.IGNORECASE)


def find_grader(
    groups: Sequence[Group],
    rewards: Sequence[Reward],
    signatures: Mapping[str, Signature],
    is_asked_for: bool,
    earlier: str | None = None,
) -> str | None:
    """Its name. `signatures` are by name, and a reward model has none. With `is_asked_for`, any function will do.

    The one that was found `earlier` stays unless the config says otherwise, so that batches can be compared.
    """
    allowed = [reward for reward in rewards if reward.accuracy is not False]
    functions = [reward for reward in allowed if reward.name in signatures]
    functions = [r for r in functions if not _abstains(groups, r, signatures[r.name])] or functions
    graders = [
        reward for reward in functions if signatures[reward.name].reads_answer or reward.source == "code"
    ]
    others = [
        reward for reward in functions if reward.source != "regex" and not _A_SHAPING.search(reward.name)
    ]
    candidates = sorted(
        graders or others,
        key=lambda reward: ("format" in reward.name.lower(), bool(_A_SHAPING.search(reward.name))),
    )
    scaled = [reward for reward in functions if signatures[reward.name].right_above is not None]
    found = [
        *(reward for reward in allowed if reward.accuracy),
        *(reward for reward in allowed if reward.name == earlier),
        *(reward for reward in allowed if reward not in scaled and _gives_acc(groups, reward.name)),
        *(r for r in candidates if r not in scaled and _gives_verdicts(groups, r, bool(graders))),
        *scaled,
        *(candidates + functions if is_asked_for else ()),
    ]
    return found[0].name if found else None


def verdicts_of(groups: Sequence[Group], grader: str) -> list[list[float | None]]:
    """How right each completion is by the reward of that name, from 0 to 1."""
    gives_acc = _gives_acc(groups, grader)
    return [[_verdict(each, grader, gives_acc) for each in group.completions] for group in groups]


def pass_rate(verdicts: Sequence[float | None]) -> float | None:
    known = [each for each in verdicts if each is not None]
    return fmean(known) if known else None


def _abstains(groups: Sequence[Group], reward: Reward, signature: Signature) -> bool:
    """An episode's own reward that is always None leaves the scoring to the others. A grader's None is no verdict."""
    sound = (each for group in groups for each in group.completions if not each.failed)
    return signature.named == {"environments"} and all(each.scores[reward.name] is None for each in sound)


def _gives_acc(groups: Sequence[Group], name: str) -> bool:
    return any(f"rewards/{name}/acc" in group.logged for group in groups)


def _gives_verdicts(groups: Sequence[Group], reward: Reward, reads_answer: bool) -> bool:
    """One that reads the answer may also give partial credit, and any one score from 1 up for a right answer."""
    sound = (each for group in groups for each in group.completions if not each.failed)
    scores = {score for each in sound if (score := each.scores[reward.name]) is not None}
    if _A_SHAPING.search(reward.name):  # it may give 0 to all, right or wrong
        return {1} <= scores <= {-1, 0, 1}
    if not reads_answer:
        return scores <= {-1, 0, 1}
    full = sum(score >= 1 for score in scores)
    # Several scores that only come near 1 may be those of right answers, scaled by their length.
    is_scaled = not full and not reward.is_built_in and sum(score > 0.5 for score in scores) > 1
    return full <= 1 and not is_scaled and all(score >= -1 for score in scores)


def _verdict(completion: Completion, name: str, gives_acc: bool) -> float | None:
    acc = completion.extras.get(f"{name}/acc", completion.extras.get("acc")) if gives_acc else None
    score = completion.scores[name]
    if isinstance(acc, int | float) and 0 <= acc <= 1:
        return 0.0 if completion.failed else float(acc)
    return None if score is None else float(not completion.failed and score >= 1)

import contextlib

import pytest

from syncline.rewards.scorer import Scorer, TrainerState
from syncline.samples import Completion, Group, Prompt


class Scoring:
    """A scorer, and what its last batch gave."""

    def __init__(self, scorer):
        self.scorer = scorer

    def __call__(self, *rows):
        """Each row is a list of texts, or a dict of columns with `texts`. Returns the rewards, row by row."""
        self.groups = []
        for index, row in enumerate(rows):
            columns = dict(row) if isinstance(row, dict) else {"texts": row}
            completions = [Completion(token_ids=list(t.encode()), text=t) for t in columns.pop("texts")]
            prompt = Prompt(
                index, f"train.jsonl, line {index + 1}", columns.pop("prompt", "Q"), columns, [1], 8
            )
            self.groups.append(Group(index, prompt, completions))
        self.metrics = self.scorer.score(self.groups, TrainerState(global_step=3, max_steps=10, epoch=0.5))
        self.completions = [completion for group in self.groups for completion in group.completions]
        return [[completion.reward for completion in group.completions] for group in self.groups]


@pytest.fixture
def scoring():
    with contextlib.ExitStack() as stack:
        yield lambda *entries: Scoring(stack.enter_context(Scorer(entries)))

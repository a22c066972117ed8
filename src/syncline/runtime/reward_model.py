"""The controller's handle on a reward model, which runs on the trainer's ranks."""

import logging
import math
from collections.abc import Sequence

from syncline.cluster.group import WorkerGroup
from syncline.data.table import RowError
from syncline.packed import PackedBatch
from syncline.placeholders import Pictures
from syncline.rewards.outcome import Outcome
from syncline.runtime.inputs import Inputs
from syncline.runtime.model import Model
from syncline.runtime.worker import Worker
from syncline.samples import Group
from syncline.topology.topology import reward_role
from syncline.trainer.sharing import Part, in_step, parts_of, share_out

logger = logging.getLogger(__name__)
Read = tuple[list[int], Pictures]  # a sample, in the reward model's own tokens
Sequences = Sequence[Read]


class RewardModelClient:
    """Which groups are scored together depends on timing. So no two share a pass, or rounding would too."""

    def __init__(self, workers: WorkerGroup[Worker], inputs: Inputs, name: str) -> None:
        topology, self._reader = inputs.topology, inputs.transcribers[name]
        self._workers, self._name, self._replicas = workers, name, topology.whole_replicas
        role = topology.roles.get(reward_role(name))
        self._model = role and Model(workers, reward_role(name), role, inputs.processor_of(role.spec))
        self._pad = topology.classifiers[name].pad_token_id
        self._warned = False

    def __call__(self, groups: Sequence[Group]) -> list[Outcome]:
        outcomes = [Outcome(len(group.completions)) for group in groups]
        read = [self._read(group, outcome) for group, outcome in zip(groups, outcomes, strict=True)]
        scores = iter(self.scores([list(filter(None, each)) for each in read if any(each)]))
        for outcome, sequences in zip(outcomes, read, strict=True):
            outcome.scores = [next(scores) if each else math.nan for each in sequences]
        return outcomes

    def scores(self, groups: Sequence[Sequences]) -> list[float]:
        """One for each sequence of each group, end to end."""
        return self._decoder_scores(self._model, groups) if self._model else self._whole_scores(groups)

    def _read(self, group: Group, outcome: Outcome) -> list[Read | None]:
        """A completion that it can't read gets None, and fails: what the model writes mustn't end a run."""
        sequences: list[Read | None] = []
        for completion in group.completions:
            try:
                token_ids, pictures, is_cut = self._reader.tokens(group.prompt, completion)
                sequences.append((token_ids, pictures))
            except RowError as error:
                is_cut, outcome.fault = False, f"can't read an answer ({error})"
                sequences.append(None)
            outcome.metrics.append((f"rewards/{self._name}/truncated", float(is_cut)))
            if is_cut and not self._warned:
                self._warned = True
                logger.warning(
                    'Reward "%s" on %s: it takes %d tokens, so it reads only the end of a longer text.',
                    *(self._name, group.prompt.place, self._reader.max_length),
                )
        return sequences

    def _whole_scores(self, groups: Sequence[Sequences]) -> list[float]:
        replicas, texts = self._replicas, [[token_ids for token_ids, _ in group] for group in groups]
        shares = [texts[rank::replicas] if rank < replicas else [] for rank in range(self._workers.size)]
        answers = self._workers.call_each(Worker.classify, [(self._name, share) for share in shares])
        return [score for i in range(len(groups)) for score in answers[i % replicas][i // replicas]]

    def _decoder_scores(self, model: Model, groups: Sequence[Sequences]) -> list[float]:
        batch = PackedBatch.of(
            (self._up_to_score(token_ids), [0], None, pictures)
            for group in groups
            for token_ids, pictures in group
        )
        parts, first, dp = list[Part](), 0, model.role.layout.dp
        for group in groups:
            (share,) = share_out(batch.take(range(first, first + len(group))), 1, model.role.budget)
            moved = [[first + index for index in each] for each in share.micro_batches]
            parts += parts_of(share._replace(micro_batches=moved))
            first += len(group)
        return model.forward(batch, in_step([parts[index::dp] for index in range(dp)])).tolist()

    def _up_to_score(self, token_ids: list[int]) -> list[int]:
        """transformers' classifiers score the last token that isn't padding."""
        last = next((index for index in reversed(range(len(token_ids))) if token_ids[index] != self._pad), 0)
        return token_ids[: last + 1]

"""The controller's handle on a reward model, which runs on the trainer's ranks."""

from collections.abc import Sequence

from syncline.cluster.group import WorkerGroup
from syncline.runtime.worker import Worker
from syncline.samples import TokenSequence
from syncline.topology.roles import reward_role
from syncline.topology.topology import Setup
from syncline.trainer.batching import deal
from syncline.trainer.work import Job

Sequences = Sequence[list[int]]


class RewardModelClient:
    """Which groups are scored together depends on timing. So no two share a pass, or rounding would too."""

    def __init__(self, workers: WorkerGroup[Worker], setup: Setup, name: str) -> None:
        self._workers, self._setup, self._name = workers, setup, name
        self._role = setup.roles.get(reward_role(name))
        self._replicas = setup.stock_replicas
        self._pad = setup.classifiers[name].config.get_text_config().pad_token_id

    def scores(self, groups: Sequence[Sequences]) -> list[float]:
        """One for each sequence of each group, end to end."""
        return self._stock_scores(groups) if self._role is None else self._decoder_scores(groups)

    def _stock_scores(self, groups: Sequence[Sequences]) -> list[float]:
        replicas = self._replicas
        hands = [groups[rank::replicas] if rank < replicas else [] for rank in range(self._workers.size)]
        answers = self._workers.call_each(Worker.classify, [(self._name, hand) for hand in hands])
        return [score for i in range(len(groups)) for score in answers[i % replicas][i // replicas]]

    def _decoder_scores(self, groups: Sequence[Sequences]) -> list[float]:
        assert self._role is not None
        layout, examples = self._role.layout, list[TokenSequence]()
        batches: list[list[int]] = []
        for group in groups:
            own = [TokenSequence(self._up_to_score(token_ids), [0]) for token_ids in group]
            (hand,) = deal(own, 1, self._setup.token_budget(self._role))
            batches += [[len(examples) + index for index in batch] for batch in hand]
            examples += own
        batches += [[]] * (-len(batches) % layout.dp)  # sharded ranks move in step
        hands = [batches[index :: layout.dp] for index in range(layout.dp)]
        jobs = [Job([[examples[i] for i in batch] for batch in hand], 1.0) for hand in hands]
        by_rank = [
            (reward_role(self._name), jobs[layout.dp_index(rank)]) for rank in range(self._workers.size)
        ]
        results = self._workers.call_each(Worker.logprobs, by_rank)
        order = [index for hand in hands for batch in hand for index in batch]
        scores = dict(zip(order, (row[0] for result in results for row in result.logprobs), strict=True))
        return [scores[index] for index in range(len(examples))]

    def _up_to_score(self, token_ids: list[int]) -> list[int]:
        """transformers' classifiers score the last token that isn't padding."""
        last = max((index for index, token in enumerate(token_ids) if token != self._pad), default=0)
        return token_ids[: last + 1]

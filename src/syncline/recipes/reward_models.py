"""The entries of `rewards` that are models: their place in a run's setup, and their link to its scorer."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace

from syncline.cluster.group import WorkerGroup
from syncline.config.inputs import ModelConfig
from syncline.data.table import RowError
from syncline.errors import InputError
from syncline.models.classifier import Classifier, find_classifier
from syncline.models.spec import SCORE
from syncline.recipes.inputs import Inputs
from syncline.rewards.entries import read_entries
from syncline.rewards.loading import Reward
from syncline.rewards.outcome import Outcome
from syncline.rewards.scorer import Scorer
from syncline.runtime.loading import load_weights, model_weights
from syncline.runtime.reward_model import RewardModelClient
from syncline.runtime.worker import Worker
from syncline.samples import Group
from syncline.topology.roles import make_role, reward_role
from syncline.topology.topology import Setup

logger = logging.getLogger(__name__)


def with_reward_models(inputs: Inputs, scorer: Scorer) -> Inputs:
    setup = place_reward_models(inputs.setup, scorer.models)
    dated = {name: replace(each, started=inputs.started) for name, each in setup.classifiers.items()}
    return replace(inputs, setup=replace(setup, classifiers=dated))


def place_reward_models(
    setup: Setup, rewards: Sequence[Reward] | None = None, *, fetch: bool = True
) -> Setup:
    """By default, those of the config. Without `fetch`, no weights are downloaded."""
    if rewards is None:
        rewards = [each for each in read_entries(setup.config.rewards) if each.is_model]
    config, roles, classifiers = setup.config, dict(setup.roles), {}
    own = config.roles.reward_model.trainer
    if own is not None and not rewards:
        raise InputError("roles.reward_model has no effect, as `rewards` names no model. Remove it.")
    for reward in rewards:
        place = f'rewards[{reward.position}], "{reward.source}"'
        source = ModelConfig(path=str(reward.source), revision=reward.args.get("revision"))
        classifier = classifiers[reward.name] = find_classifier(place, source, reward.args.get("label"))
        if fetch:
            classifier.load_tokenizer()
            classifier.fetch_weights()
        if (spec := classifier.decoder) is not None:
            roles[reward_role(reward.name)] = make_role("roles.reward_model", spec, own, None, config)
        elif own is not None and (
            keys := own.changed(*(key for key in type(own).model_fields if key != "dp"))
        ):
            raise InputError(
                f"roles.reward_model.trainer.{keys[0]} can't apply to {source.path}, which transformers runs "
                "whole on each rank. Set only dp."
            )
    return replace(setup, roles=roles, classifiers=classifiers)


def serve_reward_models(workers: WorkerGroup[Worker], setup: Setup, scorer: Scorer) -> None:
    """Loads them on these workers, which score for `scorer` from now on."""
    for name, classifier in setup.classifiers.items():
        if (role := setup.roles.get(reward_role(name))) is None:
            workers.call(Worker.load_classifier, name)
        elif SCORE in (source := model_weights(role.spec)).tensors:
            load_weights(workers, reward_role(name), [source])
        else:
            raise InputError(f"{classifier.place}: its files lack {SCORE}. Use a trained classifier.")
        scorer.reward_models[name] = _RewardModel(name, classifier, RewardModelClient(workers, setup, name))


class _RewardModel:
    def __init__(self, name: str, classifier: Classifier, judge: RewardModelClient) -> None:
        self._reader = classifier.transcriber(name)
        self._name, self._judge, self._warned = name, judge, False

    def __call__(self, groups: Sequence[Group]) -> list[Outcome]:
        outcomes = [Outcome(len(group.completions)) for group in groups]
        read = [self._read(group, outcome) for group, outcome in zip(groups, outcomes, strict=True)]
        scores = iter(self._judge.scores([list(filter(None, each)) for each in read if any(each)]))
        for outcome, sequences in zip(outcomes, read, strict=True):
            outcome.scores = [next(scores) if token_ids else math.nan for token_ids in sequences]
        return outcomes

    def _read(self, group: Group, outcome: Outcome) -> list[list[int]]:
        """A completion that it can't read gets no tokens, and fails: what the model writes mustn't end a run."""
        sequences = []
        for completion in group.completions:
            try:
                token_ids, is_cut = self._reader.tokens(group.prompt, completion)
            except RowError as error:
                token_ids, is_cut, outcome.fault = [], False, f"can't read an answer ({error})"
            sequences.append(token_ids)
            outcome.metrics.append((f"rewards/{self._name}/truncated", float(is_cut)))
            if is_cut and not self._warned:
                self._warned = True
                logger.warning(
                    'Reward "%s" on %s: it takes %d tokens, so it reads only the end of a longer text.',
                    *(self._name, group.prompt.place, self._reader.max_length),
                )
        return sequences

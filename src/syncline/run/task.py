"""A run's rows, and the rewards and tools that go with them."""

import inspect
import logging
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Self

import cloudpickle

from syncline.algorithms.own_loss import OwnLoss
from syncline.config.schema import Config
from syncline.data.mixture import Mixture
from syncline.data.offline_examples import (
    Demonstrations,
    LabelledAnswers,
    Preferences,
    Rankings,
    warn_if_unbalanced,
)
from syncline.data.prompts import AgentPrompts, Prompts
from syncline.data.rows import Rows
from syncline.data.table import DataSource, is_held_out
from syncline.data.tokenised import Tokenised
from syncline.episodes.host import Source
from syncline.episodes.toolbox import Toolbox
from syncline.errors import InputError
from syncline.processes.user_code import find_function, loading
from syncline.rewards.loading import Reward
from syncline.rewards.scorer import RewardEntry, Scorer
from syncline.run.code_digest import source_file
from syncline.run.sources import Datasets, all_rewards, gathered_rewards, sources_of
from syncline.runtime.inputs import Inputs
from syncline.runtime.reward_model import RewardModelClient
from syncline.runtime.runtime import Runtime
from syncline.sampling import Sampling

logger = logging.getLogger(__name__)

_READERS: dict[str, Any] = {
    "sft": Demonstrations,
    "distill": Demonstrations,
    "dpo": Preferences,
    "kto": LabelledAnswers,
    "reward_model": Rankings,
}


class Task:
    """What a run learns from. Holds the processes of the user's rewards and tools until it is left."""

    train: Mixture[Any]
    held_out: Mixture[Any] | None = None

    def __init__(
        self,
        config: Config,
        rewards: Sequence[RewardEntry],
        tools: Sequence[Source] | Source | None = None,
        environment_factory: Source | None = None,
        agent: Source | None = None,
        loss: Source | None = None,
        *,
        dataset: Datasets | None = None,
        eval_dataset: Datasets | None = None,
    ) -> None:
        self.own_loss = load_own_loss(config, loss)
        self.sources = sources_of(config, "train", dataset)
        sources = self.sources + sources_of(config, "eval", eval_dataset)
        with ExitStack() as stack:
            self.toolbox = stack.enter_context(Toolbox(config, tools, environment_factory, agent))
            _refuse_idle(config, rewards, sources, self.toolbox.agent is not None)
            self.scorer = None
            if config.algorithm.is_online:
                self.scorer = stack.enter_context(
                    _open_scorer(config, rewards, sources, self.toolbox.rewards)
                )
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def reward_models(self) -> list[Reward]:
        return self.scorer.models if self.scorer else []

    @property
    def weighted_rewards(self) -> int:
        """How many training learns from. The others are only measured."""
        assert self.scorer is not None
        scoring = (reward for source in self.sources for reward in self.scorer.rewards_of(source.key))
        return len({reward.name for reward in scoring if reward.weight})

    def use(self, runtime: Runtime) -> None:
        """The reward models on that runtime's ranks score from now on, and its sampler answers the agent."""
        if agent := self.toolbox.agent:
            runtime.workers.require_support(Sampling(0, stop=("any",)))  # as any of its requests may have
            agent.shares_cores = runtime.inputs.topology.device_type == "cpu"
        for name in runtime.inputs.transcribers:
            assert self.scorer is not None
            self.scorer.reward_models[name] = RewardModelClient(
                runtime.workers.trainers, runtime.inputs, name
            )


def _open_scorer(
    config: Config,
    shared: Sequence[RewardEntry],
    sources: Sequence[DataSource],
    of_episodes: Sequence[RewardEntry],
) -> Scorer:
    """An environment's or an agent's own rewards score the rows of every source."""
    entries, positions = gathered_rewards(shared, sources)
    if config.algorithm.name != "distill" and not of_episodes:
        if not entries:
            raise InputError("rewards is empty. Name at least one, such as `rewards: [exact_match]`.")
        if bare := [key for key, own in positions.items() if not own]:
            raise InputError(
                f"No reward scores {bare[0]}. Name one in `rewards`, or list the source with `rewards` of its own."
            )
    for own in positions.values():
        own += range(len(entries), len(entries) + len(of_episodes))
    normalizes = config.algorithm.normalizes_each_reward
    return Scorer(
        [*entries, *of_episodes], config.rollout.stop, normalizes_each=normalizes, positions=positions
    )


def load_own_loss(config: Config, given: Source | None = None) -> OwnLoss | None:
    """The function that is `given`, or else that algorithm.loss names."""
    if (source := config.algorithm.loss if given is None else given) is None:
        return None
    try:
        with loading():
            loss = OwnLoss.of(find_function(source))
    except InputError as error:
        raise InputError(f"algorithm.loss: {error}") from None
    if loss.needs_entropy and config.algorithm.name == "reward_model":
        raise InputError("algorithm.loss: a reward model's scores have no entropies. Remove that parameter.")
    if source_file(source) and (module := inspect.getmodule(loss.function)):
        cloudpickle.register_pickle_by_value(module)  # a rank may not find the file
    return loss


def mixed(inputs: Inputs, sources: Sequence[Rows], toolbox: Toolbox | None = None) -> Mixture[Any]:
    data = Mixture([tokenised(inputs, rows, toolbox) for rows in sources])
    algorithm = inputs.config.algorithm
    if algorithm.name == "kto" and not is_held_out(data.key) and not algorithm.loss:
        warn_if_unbalanced(data, algorithm.desirable_weight, algorithm.undesirable_weight)
    return data


def tokenised(inputs: Inputs, rows: Rows, toolbox: Toolbox | None = None) -> Tokenised[Any]:
    """As prompts, or as the offline algorithm's examples."""
    config = inputs.config
    if not config.algorithm.is_online:
        reader = _READERS[config.algorithm.name]
        inputs.suggest_chat(rows)
        size = inputs.spec.config.vocab_size
        examples = reader(
            rows,
            inputs.tokenizer,
            inputs.max_length,
            inputs.end_token_ids,
            size,
            inputs.processor,
            inputs.defaults,
        )
        if config.data.max_length is None:
            examples.check_most_fit()
        return examples
    if config.algorithm.name == "distill" and "completion" in rows.column_names and not all_rewards(config):
        logger.warning(
            "The student writes its own completions. For the rows', set algorithm.on_policy=false."
        )
    if toolbox is None:
        return inputs.prompts(rows)
    prompts = inputs.prompts(rows, kind=AgentPrompts if toolbox.agent else Prompts)
    prompts = toolbox.offer(prompts, inputs.end_token_ids)
    if toolbox.episodes is None:  # episodes are always chats
        inputs.suggest_chat(rows)
    for name, transcriber in inputs.transcribers.items():
        for prompt in prompts.examples() if rows.scored_by is None or name in rows.scored_by else ():
            transcriber.check(prompt, toolbox.episodes is not None)
    return prompts


def _refuse_idle(
    config: Config, rewards: Sequence[RewardEntry], sources: Sequence[DataSource], has_agent: bool
) -> None:
    """What every source replaces with its own, and what none can have."""
    shared = {
        "rewards": rewards or None,
        "data.chat": config.data.chat,
        "data.system_prompt": config.data.system_prompt,
    }
    trains = any(not is_held_out(each.key) for each in sources)  # or a script may yet bring its rows
    for key, value in shared.items():
        own = [getattr(each, key.removeprefix("data.")) for each in sources]
        if trains and value is not None and all(each is not None for each in own):
            raise InputError(f"{key} has no effect, as each source has its own. Remove it.")
    for source in sources:
        if source.rewards is not None and not config.algorithm.is_online:
            raise InputError(
                f"{source.key}.rewards has no effect with {config.algorithm.setting}. Remove it."
            )
        for key in ("system_prompt", "chat_template_kwargs"):
            if has_agent and getattr(source, key):
                raise InputError(
                    f"{source.key}.{key} has no effect with an agent, whose endpoint serves all sources. "
                    f"Set data.{key}, or have the agent send it."
                )

"""A run's rows, and the rewards and tools that go with them."""

import inspect
import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

import cloudpickle

from syncline.algorithms.own_loss import OwnLoss
from syncline.config.schema import Config
from syncline.data.forms.token_ids import PROMPT_COLUMNS
from syncline.data.offline_examples import Demonstrations, LabelledAnswers, Preferences, Rankings
from syncline.data.prompts import AgentPrompts, Prompts
from syncline.data.rows import Rows, load_rows
from syncline.data.sources.reading import has_text_files
from syncline.data.table import Reading
from syncline.data.tokenised import Tokenised
from syncline.episodes.host import Source
from syncline.episodes.toolbox import Toolbox
from syncline.errors import InputError
from syncline.processes.user_code import find_function, loading
from syncline.rewards.loading import Reward
from syncline.rewards.scorer import RewardEntry, Scorer
from syncline.run.code_digest import source_file
from syncline.run.provenance import pins_of, stored_run_state
from syncline.runtime.inputs import Inputs
from syncline.runtime.reward_model import RewardModelClient
from syncline.runtime.runtime import Runtime
from syncline.sampling import Sampling

logger = logging.getLogger(__name__)

Dataset = Iterable[Mapping[str, Any]]
_READERS: dict[str, Any] = {
    "sft": Demonstrations,
    "distill": Demonstrations,
    "dpo": Preferences,
    "kto": LabelledAnswers,
    "reward_model": Rankings,
}


class Task:
    """What a run learns from. Holds the processes of the user's rewards and tools until it is left."""

    train: Tokenised[Any]
    held_out: Tokenised[Any] | None = None

    def __init__(
        self,
        config: Config,
        rewards: Sequence[RewardEntry],
        tools: Sequence[Source] | Source | None = None,
        environment_factory: Source | None = None,
        agent: Source | None = None,
        loss: Source | None = None,
    ) -> None:
        self.own_loss = load_own_loss(config, loss)
        with ExitStack() as stack:
            self.toolbox = stack.enter_context(Toolbox(config, tools, environment_factory, agent))
            self.scorer = None
            if config.algorithm.is_online:
                entries, normalizes = (
                    [*rewards, *self.toolbox.rewards],
                    config.algorithm.normalizes_each_reward,
                )
                if not entries and config.algorithm.name != "distill":
                    raise InputError("rewards is empty. Name at least one, such as `rewards: [exact_match]`.")
                self.scorer = stack.enter_context(
                    Scorer(entries, config.rollout.stop, normalizes_each=normalizes)
                )
            self._stack = stack.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def reward_models(self) -> list[Reward]:
        return self.scorer.models if self.scorer else []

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


def read_rows(
    config: Config,
    split: str,
    scorer: Scorer | None,
    dataset: Dataset | None = None,
    *,
    first: int | None = None,
    state: Mapping[str, Any] | None = None,
    as_written: bool = False,
) -> Rows:
    """The rows of `dataset` if one is given, and otherwise of data.train or data.eval. With `first`, only so many."""
    data = config.data
    key, source = (f"data.{split}", getattr(data, split)) if dataset is None else ("dataset", dataset)
    if source is None:
        raise InputError(f"{key} is not set. Name a file, such as {key}={split}.jsonl.")
    if data.encoding is not None and first is None:
        _require_text_files(data.encoding, data.train if dataset is None else None, data.eval)
    state = stored_run_state(config) if state is None else state
    if isinstance(source, Iterator) and "fingerprints" in state:
        source = list(source)  # to check a checkpoint of the first release, it is read twice
    rows = load_rows(
        source,
        data.columns,
        key,
        chat=data.chat,
        revision=data.eval_revision if split == "eval" else data.revision,
        encoding=data.encoding,
        held_out=None if split == "eval" else data.eval,
        first=first,
        as_written=as_written,
        keeps_every_row=pins_of(state).first_release,
    )
    if scorer is not None and PROMPT_COLUMNS & rows.column_names:  # a missing prompt gets its own message
        scorer.check_columns(rows.column_names, key)
    return rows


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
        if isinstance(examples, LabelledAnswers) and rows.key != "data.eval" and not config.algorithm.loss:
            examples.warn_if_unbalanced(
                config.algorithm.desirable_weight, config.algorithm.undesirable_weight
            )
        return examples
    if config.algorithm.name == "distill" and "completion" in rows.column_names and not config.rewards:
        logger.warning(
            "The student writes its own completions. For the rows', set algorithm.on_policy=false."
        )
    if toolbox is None:
        return inputs.prompts(rows)
    prompts = inputs.prompts(rows, kind=AgentPrompts if toolbox.agent else Prompts)
    prompts = toolbox.offer(prompts, inputs.end_token_ids)
    if toolbox.episodes is None:  # episodes are always chats
        inputs.suggest_chat(rows)
    for transcriber in inputs.transcribers.values():
        for prompt in prompts.examples():
            transcriber.check(prompt, toolbox.episodes is not None)
    return prompts


def _require_text_files(encoding: str, train: str | None, held_out: str | None) -> None:
    named = {"data.train": train, "data.eval": held_out}
    if not any(has_text_files(each, Reading(key, encoding=encoding)) for key, each in named.items() if each):
        raise InputError(
            f"data.encoding={encoding} has no effect, as the data has no local JSON or CSV file. Remove it."
        )

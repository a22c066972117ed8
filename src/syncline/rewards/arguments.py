"""Turns a group into the keyword arguments of TRL's and verl's reward functions."""

import io
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import cloudpickle

from syncline.errors import InputError
from syncline.pictures import Picture, lazy_image
from syncline.rewards.loading import LOGGERS, TRL_GIVEN, VERL_GIVEN, Reward, Signature, TrainerState
from syncline.samples import Completion, EpisodeRecord, Prompt

_VERL_BATCH_GIVEN = {f"{name}s" for name in VERL_GIVEN}
# A scorer of verl's gets these only if it names them. `response_ids` is verl's word, and `completion_ids` TRL's.
_VERL_IDS = {"completion_ids", "response_ids", "prompt_ids"}
_GROUND_TRUTH_COLUMNS = {"reward_model", "ground_truth", "answer"}


def check_columns(reward: Reward, signature: Signature, columns: set[str], key: str) -> None:
    given = VERL_GIVEN if signature.per_sample else _VERL_BATCH_GIVEN if signature.is_verl else TRL_GIVEN
    missing = set(signature.required - columns - given - (_VERL_IDS if signature.is_verl else set()))
    if signature.required & given & {"ground_truth", "ground_truths"} and not columns & _GROUND_TRUTH_COLUMNS:
        missing.add("answer")
    if not missing:
        return
    column = min(missing)
    spare = columns - signature.named - {"prompt"}
    found = ", ".join(f'"{name}"' for name in sorted(columns))
    message = (
        f'Reward "{reward.name}" needs the column "{column}", which {key} lacks; found {found}. '
        f"Set data.columns.{column}={min(spare) if len(spare) == 1 else 'COLUMN'}"
    )
    if column in signature.required:
        message += f", or give it a value in the reward's args.{column}"
    if not signature.reads_completions:
        message += ". The model's answers are passed as `completions`, or one at a time as `solution_str`"
    raise InputError(message + ".")


def call_arguments(
    reward: Reward,
    signature: Signature,
    prompt: Prompt,
    completions: list[Completion],
    columns: set[str],
    state: TrainerState,
) -> dict[str, Any]:
    """Lists with one entry per completion, but for verl's usual form. `columns` are those that any row has."""
    names = (columns & signature.named if signature.is_verl else columns) | signature.required
    offered = {name: prompt.columns.get(name) for name in sorted(names) if name != "prompt"}
    if "prompt" in signature.named:
        offered["prompt"] = prompt.content
    if signature.per_sample:
        offered |= _verl_sample(reward, prompt, completions[0])
    else:
        offered = {name: [value] * len(completions) for name, value in offered.items()}
        if signature.is_verl:
            samples = [_verl_sample(reward, prompt, completion) for completion in completions]
            offered |= {f"{name}s": [each[name] for each in samples] for name in VERL_GIVEN}
        else:
            offered |= _trl_lists(prompt, completions) | {"trainer_state": state} | dict.fromkeys(LOGGERS)
    for name in _VERL_IDS & signature.named if signature.is_verl else ():
        ids = [
            each.after(prompt) if name == "prompt_ids" else each.token_ids.tolist() for each in completions
        ]
        offered[name] = ids[0] if signature.per_sample else ids
    taken = (offered.keys() if signature.takes_any else signature.named) - signature.bound
    return {name: value for name, value in offered.items() if name in taken}


def pickled(arguments: dict[str, Any]) -> bytes:
    """Each picture arrives as a PIL image, which only a function that reads its pixels decodes."""
    _Pickler(file := io.BytesIO()).dump(arguments)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Picture):
            return lazy_image, (value.data, value.digest, value.size)
        return super().reducer_override(value)


def _trl_lists(prompt: Prompt, completions: list[Completion]) -> dict[str, Any]:
    texts: list[Any] = [completion.text for completion in completions]
    if not isinstance(prompt.content, str):
        texts = [[each.message or {"role": "assistant", "content": each.text}] for each in completions]
    offered: dict[str, Any] = {
        "prompts": [prompt.content] * len(completions),
        "completions": texts,
        "completion_ids": [completion.token_ids.tolist() for completion in completions],
    }
    if episodes := [completion.episode for completion in completions if completion.episode]:
        offered["prompts"] = [episode.prompt for episode in episodes]
        offered["completions"] = [episode.messages for episode in episodes]
        if episodes[0].environment is not None:
            offered["environments"] = [_environment(episode) for episode in episodes]
    return offered


def _verl_sample(reward: Reward, prompt: Prompt, completion: Completion) -> dict[str, Any]:
    extra_info, episode = prompt.columns.get("extra_info"), completion.episode
    if extra_info is None or isinstance(extra_info, Mapping):
        # verl counts the prompt, each of the model's turns, and each round of replies between those.
        extra_info = {**(extra_info or {}), "num_turns": 2 * (episode.turns if episode else 1)}
    return {
        "data_source": prompt.columns.get("data_source"),
        "solution_str": _last_turn(completion) if reward.is_built_in else completion.text,
        "ground_truth": _ground_truth(reward, prompt.columns),
        "extra_info": extra_info,
    }


def _environment(episode: EpisodeRecord) -> SimpleNamespace:
    """Stands in for the instance, which lives in another process and has gone on to another episode."""
    attributes = {**(episode.environment or {}), "get_reward": lambda: episode.environment_reward}
    return SimpleNamespace(**attributes)


def _last_turn(completion: Completion) -> str:
    """What a built-in reads. Neither a tool's output nor a call's arguments must pass for an answer."""
    if completion.episode:
        last = completion.episode.messages[-1]
        if completion.last_turn is None or last.get("tool_calls"):
            return last.get("content") or ""
    return completion.text if completion.last_turn is None else completion.last_turn


def _ground_truth(reward: Reward, row: dict[str, Any]) -> Any:
    nested = row.get("reward_model")
    verl = [nested.get("ground_truth") if isinstance(nested, Mapping) else None, row.get("ground_truth")]
    candidates = [row.get("answer"), *verl] if reward.is_built_in else [*verl, row.get("answer")]
    return next((value for value in candidates if value is not None), None)

"""From the arguments of `Runtime.sample` to prompts and sampling settings."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, ValidationError

from syncline.config.fields import Count, NonNegative, Positive, Section, Text, Whole, listed
from syncline.config.limits import MOST_COMPLETIONS
from syncline.data.rows import load_rows
from syncline.errors import InputError
from syncline.runtime.inputs import Inputs
from syncline.samples import Prompt
from syncline.sampling import Sampling


class _Arguments(Section):
    n: Count
    max_tokens: Count
    temperature: NonNegative
    top_k: Whole
    top_p: Annotated[Positive, Field(le=1)]
    stop: Annotated[tuple[Text, ...], BeforeValidator(listed)]


def read_requests(inputs: Inputs, prompts: Iterable[Any], **given: Any) -> tuple[list[Prompt], int, Sampling]:
    """The prompts, how many completions each gets, and their settings. Where one is None, it is the config's."""
    rollout = inputs.config.rollout
    defaults = rollout.model_dump(include=set(given)) | {"max_tokens": rollout.max_completion_length}
    try:
        asked = _Arguments.model_validate(defaults | {k: v for k, v in given.items() if v is not None})
    except ValidationError as error:
        name, fault = str(error.errors()[0]["loc"][0]), error.errors()[0]["msg"]
        raise InputError(f"sample() got {name}={given[name]!r:.60}. {fault}.") from None
    sampling = inputs.for_training(Sampling(asked.temperature, asked.top_k, asked.top_p, asked.stop))
    return _tokenised(inputs, _listed(prompts, asked.n), asked.max_tokens), asked.n, sampling


def _listed(prompts: Iterable[Any], n: int) -> list[Any]:
    is_many = isinstance(prompts, Iterable) and not isinstance(prompts, str | Mapping)
    found = list(prompts) if is_many else []
    if not is_many or not all(map(_is_prompt, found)):
        raise InputError(
            "sample() takes a list of prompts, each a text, a list of messages or of token ids, or a row. "
            "Put a single one in a list."
        )
    if len(found) * n > MOST_COMPLETIONS:
        raise InputError(
            f"sample() got {len(found):,} prompts with n={n:,}, and the limit is {MOST_COMPLETIONS:,} completions "
            "at once. Ask for fewer at a time."
        )
    return found


def _is_prompt(value: Any) -> bool:
    """Not a number, which a row would read as text, and not a lone message."""
    is_row = isinstance(value, Mapping) and not {"role", "content"} <= value.keys()
    return is_row or isinstance(value, str | list | tuple)


def _tokenised(inputs: Inputs, given: list[Any], max_tokens: int) -> list[Prompt]:
    """As rows of the data are."""
    if not given:
        return []
    data = inputs.config.data
    columns = data.columns if all(isinstance(each, Mapping) for each in given) else {}
    records = [each if isinstance(each, Mapping) else {"prompt": each} for each in given]
    rows = load_rows(records, columns, "prompts", chat=data.chat)
    inputs.suggest_chat(rows)
    prompts, found = inputs.prompts(rows, max_tokens), []
    for index in range(len(prompts)):
        if (prompt := prompts[index]) is None:
            raise InputError(
                f"{rows.place(index)}: the prompt leaves no room to answer within "
                f"data.max_length={prompts.max_length}. Shorten it, or raise that."
            )
        found.append(prompt)
    return found

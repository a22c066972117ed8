"""Refuses LoRA where the model must write a token that its frozen head can't tell from others.

Base models often leave the rows of their chat tokens alike."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from syncline.data.offline_examples import Demonstrations, OfflineExamples
from syncline.data.tokenised import Tokenised
from syncline.errors import InputError
from syncline.pretrained.frozen_head import FrozenHead, frozen_head
from syncline.pretrained.names import names_of
from syncline.runtime.inputs import Inputs
from syncline.runtime.loading import model_weights
from syncline.samples import OfflineExample

_ROWS_TRIED = 64


def refuse_untrained(inputs: Inputs, data: Tokenised[Any]) -> None:
    if isinstance(data, OfflineExamples):
        refuse_untrained_tokens(inputs, data)
    else:
        refuse_untrained_ends(inputs)


def refuse_untrained_tokens(inputs: Inputs, examples: OfflineExamples) -> None:
    """For the answers of SFT and distillation, and the chosen or desirable ones of DPO and KTO."""
    tokenizer = inputs.tokenizer
    if (head := _frozen_head(inputs)) is None:
        return
    ends, has_sides = inputs.end_token_ids, not isinstance(examples, Demonstrations)
    untrained = head.untrained(ends, ends)
    tried = [examples[row] for row in range(0, len(examples), -(-len(examples) // _ROWS_TRIED))]
    if untrained:
        tried += _one_of_each_ending(examples, tokenizer.convert_ids_to_tokens(list(untrained)))
    learnt = {
        token
        for example in filter(None, tried)
        for sequence in (example.sides[0] if has_sides else example.sequences)
        for token in sequence.scored_ids
    }
    untrained |= head.untrained(learnt.intersection(tokenizer.added_tokens_decoder) - ends, ends)
    if found := learnt.intersection(untrained):
        token, eos, fix = min(found), tokenizer.eos_token_id, ""
        if token in ends and eos is not None and eos not in untrained:
            fix = f" Or set model.chat_template to a template with {tokenizer.eos_token} in its place."
        raise _refusal(inputs, "the answers hold", token, untrained, fix)


def refuse_untrained_ends(inputs: Inputs) -> None:
    """For RL, in which any one way to end an answer will do."""
    ends = inputs.end_token_ids
    if inputs.config.rollout.stop or (head := _frozen_head(inputs)) is None:
        return
    if ends and (untrained := head.untrained(ends, ends)).keys() == ends:
        raise _refusal(inputs, "an answer must end with", min(ends), untrained, " Or set rollout.stop.")


def _frozen_head(inputs: Inputs) -> FrozenHead | None:
    spec = inputs.spec
    if spec.lora is None or spec.scores or spec.trains(names_of(spec).head):
        return None
    return frozen_head(spec, model_weights(spec).tensors)


def _refusal(inputs: Inputs, need: str, token: int, untrained: Mapping[int, float], fix: str) -> InputError:
    text = inputs.tokenizer.convert_ids_to_tokens(token)
    return InputError(
        f"lora: {need} {text}, which {inputs.spec.source.path} was never trained to write. Its head stays "
        "frozen, and has nearly the same row for other tokens, so the token's probability could never pass "
        f"{untrained[token]:.0%}. Add it to model.add_tokens, so that its row trains, or start from the "
        f"instruct model.{fix}"
    )


def _one_of_each_ending(examples: OfflineExamples, texts: Collection[str]) -> Iterator[OfflineExample]:
    """An answer ends as a text, a turn or a tool call does, or with one of `texts` that the row itself spells."""
    seen: set[Any] = set()
    ids = set(examples.tokenizer.convert_tokens_to_ids(list(texts)))
    for index, row in enumerate(examples.rows):
        if not examples.is_wanted(row):
            continue
        ending: Any
        if given := examples.ids(row):
            ending = frozenset(ids.intersection(given[0].token_ids))
        elif isinstance(answer := _answer_of(examples.read(row)), str):
            ending = tuple(text in answer for text in texts)
        else:
            ending = frozenset(bool(each.get("tool_calls")) for each in answer if each["role"] == "assistant")
        if ending not in seen and (example := examples[index]) and example.chosen_count:
            seen.add(ending)
            yield example


def _answer_of(parts: Any) -> Any:
    prompt, whole = parts[:2]
    return whole[len(prompt or "") :]

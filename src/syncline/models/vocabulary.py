"""`model.add_tokens` and `model.eos_token`: what they do to a tokenizer, and to a model's config."""

import copy
from dataclasses import dataclass
from functools import partial
from typing import Any

from transformers import AddedToken

from syncline.config.inputs import ModelConfig
from syncline.data.tokens.markers import OWN_TOKENS
from syncline.errors import InputError

# Gemma 4 has a second table, with a row of inputs to the layers for each token.
SIZE_KEYS = ("vocab_size", "vocab_size_per_layer_input")


@dataclass(frozen=True)
class AddedTokens:
    named: tuple[int, ...]  # the ids of all that the config names, new or not
    new: tuple[int, ...]  # the rows that start from the mean
    old_rows: int  # the mean is of this many. Any others only pad the table
    stored_rows: int  # that the tables had before


def add_tokens(tokenizer: Any, source: ModelConfig) -> None:
    """One that is a token of its own already stays as it is. Only the EOS is special, so that decoding keeps tags."""
    old, whole, eos = tokenizer.get_vocab(), tokenizer.get_added_vocab(), source.eos_token
    taken, own = set(old.values()), [*tokenizer.init_kwargs.get(OWN_TOKENS, ())]
    decode = partial(tokenizer.decode, clean_up_tokenization_spaces=False)
    for text in (text for text in source.tokens if text not in whole):
        place = f"model.{'eos_token' if text == eos else 'add_tokens'}: {text!r}"
        ids = tokenizer.encode(text, add_special_tokens=False)
        if text not in old and len(ids) == 1 and decode(ids) == text:
            raise InputError(
                f"{place} is one token of {source.path} already, {tokenizer.convert_ids_to_tokens(ids[0])!r}, and "
                f"an untrained one would take its place. {'Use rollout.stop' if text == eos else 'Remove it'}."
            )
        tokenizer.add_tokens([AddedToken(text, normalized=False, special=text == eos)])
        token = tokenizer.convert_tokens_to_ids(text)
        if (read := decode([token])) != text or (text not in old and token in taken):
            fault = f"decodes it as {read!r}" if read != text else f"gives it the id of another, {token}"
            raise InputError(
                f"{place} can't be a token, as the tokenizer of {source.path} {fault}. Spell it in ASCII, or remove it."
            )
        own.append(text)
    if own:
        tokenizer.init_kwargs[OWN_TOKENS] = own
    if eos is not None and eos != tokenizer.eos_token:
        tokenizer.add_special_tokens({"eos_token": eos})


def find_added(tokenizer: Any, source: ModelConfig, rows: int) -> AddedTokens:
    """`tokenizer` is the files' own, and gains the tokens. The model's tables have `rows`."""
    old = set(tokenizer.get_vocab().values())
    add_tokens(tokenizer, source)
    named = sorted(tokenizer.convert_tokens_to_ids(list(source.tokens)))
    new = {*named} - old | {*range(rows, named[-1] + 1)}
    return AddedTokens(tuple(named), tuple(sorted(new)), min(rows, max(old) + 1), rows)


def resized(config: Any, size: int) -> Any:
    """A copy of a text model's config, or of a multimodal one's."""
    config = copy.deepcopy(config)
    text = config.get_text_config(decoder=True)
    for key in SIZE_KEYS:
        if hasattr(text, key):
            setattr(text, key, size)
    return config

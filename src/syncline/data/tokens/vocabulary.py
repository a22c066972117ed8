"""Refuses a row with a token that only the tokenizer has, which the model would embed as zeros."""

from collections.abc import Sequence
from typing import Any

from syncline.data.table import RowError


def check_tokens(token_ids: Sequence[int], tokenizer: Any, vocab_size: int) -> None:
    if (token := max(token_ids)) >= vocab_size:
        raise RowError(
            f"the row has the token {tokenizer.decode([token])!r} (id {token}), but the model has "
            f"embeddings for {vocab_size} tokens. Use the model's own tokenizer, or call "
            "resize_token_embeddings and save the model again."
        )

"""What is asked of a tokenizer as a whole."""

from collections.abc import Sequence
from typing import Any

from syncline.data.table import RowError

_STEPS = {"__call__", "_encode_plus", "_switch_to_input_mode", "decode", "_decode"}


def plain_backend(tokenizer: Any) -> Any:
    """Its Rust tokenizer, which is several times faster alone. None if its class adds any step of its own."""
    owners = {each.__name__ for each in type(tokenizer).__mro__ if _STEPS & vars(each).keys()}
    return tokenizer.backend_tokenizer if owners == {"TokenizersBackend", "PreTrainedTokenizerBase"} else None


def check_tokens(token_ids: Sequence[int], tokenizer: Any, vocab_size: int) -> None:
    """Refuses a token that only the tokenizer has, which the model would embed as zeros."""
    if (token := max(token_ids)) >= vocab_size:
        raise RowError(
            f"the row has the token {tokenizer.decode([token])!r} (id {token}), but the model has "
            f"embeddings for {vocab_size} tokens. Use the model's own tokenizer, or call "
            "resize_token_embeddings and save the model again."
        )

"""What a reward model reads of a completion, in its own tokens."""

from typing import Any

from syncline.data.encoder import Arguments, Encoder, Rendered
from syncline.data.table import RowError
from syncline.data.templates import template_arguments
from syncline.errors import InputError
from syncline.samples import Completion, Messages, Prompt


class Transcriber:
    """`name` is the reward's. With `closes_text`, plain text gets the end token, as when it was trained."""

    def __init__(self, name: str, tokenizer: Any, max_length: int, closes_text: bool) -> None:
        self.max_length = max_length
        self._name, self._tokenizer, self._encoder = name, tokenizer, Encoder(tokenizer)
        self._end = (tokenizer.eos_token or "") if closes_text else ""

    def tokens(self, prompt: Prompt, completion: Completion) -> tuple[list[int], bool]:
        """The tokens, and whether they were cut to fit. A cut takes the start, which leaves the answer."""
        try:
            rendered, is_templated = self._render(prompt, completion)
            # A template writes its own special tokens. Otherwise the tokenizer adds them, such as BERT's [CLS].
            encoded = self._encoder.encode(
                rendered, add_special_tokens=not is_templated, return_special_tokens_mask=True
            )
            if not (token_ids := encoded["input_ids"]):
                raise RowError("its tokenizer gives this text no tokens. Check the row.")
        except RowError as error:
            raise InputError(f'Reward "{self._name}" on {prompt.place}: {error}') from None
        excess = max(0, len(token_ids) - self.max_length)
        added = next((i for i, special in enumerate(encoded["special_tokens_mask"]) if not special), 0)
        return token_ids[:added] + token_ids[added + excess :], excess > 0

    def _render(self, prompt: Prompt, completion: Completion) -> tuple[Rendered, bool]:
        answer = [{"role": "assistant", "content": completion.text}]
        if completion.episode is not None:
            messages = completion.episode.prompt + completion.episode.messages
        elif isinstance(prompt.content, str):
            whole = self._encoder.joined(prompt.content, self._encoder.render(_plain, answer, {}))
            return Rendered(whole.text.removesuffix(self._end) + self._end, whole.is_escaped), False
        else:
            messages = prompt.content + answer
        if not self._tokenizer.chat_template:
            return self._encoder.render(_plain, messages, {}), False
        return self._encoder.render(self._apply, messages, template_arguments(prompt.columns)), True

    def _apply(self, messages: Messages, arguments: Arguments) -> str:
        try:
            return self._tokenizer.apply_chat_template(messages, tokenize=False, **arguments)
        except Exception as error:  # a template is a program, and may raise anything
            raise RowError(f"its chat template failed ({error!s:.500}). Mend the row.") from None


def _plain(messages: Messages, _: Arguments) -> str:
    """A line for each message. Content may be a list of parts."""
    contents = (message.get("content") or "" for message in messages)
    return "\n".join(
        content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        for content in contents
    )

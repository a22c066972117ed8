"""What a reward model reads of a completion, in its own tokens."""

from dataclasses import dataclass
from typing import Any

from syncline.data.templates import template_arguments
from syncline.errors import InputError
from syncline.samples import Completion, Messages, Prompt


@dataclass(frozen=True)
class Transcriber:
    name: str  # the reward's
    tokenizer: Any
    max_length: int
    closes_text: bool  # with the end token, as it was trained

    def tokens(self, prompt: Prompt, completion: Completion) -> tuple[list[int], bool]:
        """The tokens, and whether they were cut to fit. A cut takes the start, which leaves the answer."""
        text, is_templated = self._text(prompt, completion)
        # A template writes its own special tokens. Otherwise the tokenizer adds them, such as BERT's [CLS].
        encoded = self.tokenizer(
            text, add_special_tokens=not is_templated, return_special_tokens_mask=True, verbose=False
        )
        token_ids = list(encoded["input_ids"])
        if not token_ids:
            raise self._fault(prompt, "its tokenizer gives this text no tokens. Check the row")
        excess = max(0, len(token_ids) - self.max_length)
        added = next((i for i, special in enumerate(encoded["special_tokens_mask"]) if not special), 0)
        return token_ids[:added] + token_ids[added + excess :], excess > 0

    def _text(self, prompt: Prompt, completion: Completion) -> tuple[str, bool]:
        if completion.episode is not None:
            messages = completion.episode.prompt + completion.episode.messages
        elif isinstance(prompt.content, str):
            end = (self.tokenizer.eos_token or "") if self.closes_text else ""
            return (prompt.content + completion.text).removesuffix(end) + end, False
        else:
            messages = [*prompt.content, {"role": "assistant", "content": completion.text}]
        if not self.tokenizer.chat_template:
            return _plain(messages), False
        arguments = template_arguments(prompt.columns)
        try:
            return self.tokenizer.apply_chat_template(messages, tokenize=False, **arguments), True
        except Exception as error:  # a template is a program, and may raise anything
            raise self._fault(prompt, f"its chat template failed ({error}). Mend the row") from None

    def _fault(self, prompt: Prompt, text: str) -> InputError:
        return InputError(f'Reward "{self.name}" on {prompt.place}: {text}.')


def _plain(messages: Messages) -> str:
    """A line for each message. Content may be a list of parts."""
    contents = (message.get("content") or "" for message in messages)
    return "\n".join(
        content if isinstance(content, str) else "".join(part.get("text", "") for part in content)
        for content in contents
    )

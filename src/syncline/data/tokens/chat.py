"""A row's texts and conversations as tokens."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from syncline.data.table import RowError
from syncline.data.tokens.encoder import Arguments, Encoder, Rendered
from syncline.data.tokens.fitting import Arrangement, template_of
from syncline.data.tokens.parts import placed
from syncline.data.tokens.turns import EndTokens, Turns
from syncline.messages import image_parts
from syncline.pictures import PictureError
from syncline.placeholders import Pictures, reached
from syncline.samples import Messages, common_prefix

_end_tokens = lru_cache(maxsize=16)(EndTokens)


@dataclass(frozen=True)
class Conversation:
    """Messages that are fitted to the template and escaped. `arrange` gives them, or some of them, to `turns`."""

    messages: Messages
    arrange: Arrangement
    turns: Turns
    rendered: Rendered  # as the template writes them all


@dataclass(frozen=True)
class Chat:
    """Tokenises for one row. `arguments` are the row's tools and chat_template_kwargs."""

    encoder: Encoder
    end_token_ids: frozenset[int]
    arguments: Arguments
    max_length: float = math.inf  # a longer sequence may lack its end, but is still longer

    @property
    def tokenizer(self) -> Any:
        return self.encoder.tokenizer

    @property
    def ends(self) -> EndTokens:
        return _end_tokens(self.tokenizer, self.end_token_ids)

    def prompt(self, content: str | Messages, continues: bool = False) -> list[int]:
        """What the model is given when it is to answer, or to go on from the last message."""
        if isinstance(content, str):
            return self._opened(content, lambda text: self.encoder.tokens(Rendered(text), self.max_length))
        talk = self.conversation(content, add_generation_prompt=not continues)
        *history, last = talk.arrange(talk.messages)
        text = talk.turns.continued(history, last) if continues else talk.rendered.text
        return self.encoder.tokens(Rendered(text, talk.rendered.is_escaped), self.max_length)

    def finished(self, content: str | Messages) -> list[int]:
        """A text with one end token, or a conversation as the template closes it."""
        if isinstance(content, str):
            return self._opened(content, lambda text: self.closed(Rendered(self._with_one_end(text))))
        talk = self.conversation(content)
        *history, last = talk.arrange(talk.messages)
        text = talk.rendered.text
        if history and last["role"] == "assistant":
            # With its reasoning, even if the template cuts that.
            text = talk.turns.written(history, last).text
        if token_ids := self.encoder.tokens(Rendered(text, talk.rendered.is_escaped), self.max_length):
            return token_ids
        raise RowError("the chat template gives this row no tokens. Check the row and model.chat_template.")

    def pictures(self, content: str | Messages, token_ids: Sequence[int]) -> Pictures:
        """Those of `content` that its ids, or their start, have placeholders for. Ids that are too long have none."""
        if len(token_ids) > self.max_length:
            return ()
        parts = [] if isinstance(content, str) else image_parts(placed(content, self.encoder.processor))
        try:
            return reached(token_ids, tuple(part.shown for part in parts), self.encoder.picture_id)
        except PictureError as error:
            spelt = self.tokenizer.decode([self.encoder.picture_id])
            raise RowError(
                f'the text spells the placeholder {spelt}, and so {error}. Give its picture in "image" or in a '
                "message's parts, or take the placeholder out."
            ) from None

    def conversation(self, messages: Messages, *, add_generation_prompt: bool = False) -> Conversation:
        """Raises RowError if the template would leave out a part of the messages."""
        template = template_of(self.tokenizer, self.arguments)
        messages = template.with_its_fields(placed(messages, self.encoder.processor))
        arrange = template.arrangement(messages, self.arguments)

        def write(messages: Messages, arguments: Arguments) -> str:
            return template.write(arrange(messages), arguments, add_generation_prompt=add_generation_prompt)

        rendered = self.encoder.render(write, messages, self.arguments)
        escaped, arguments = rendered.inputs
        return Conversation(escaped, arrange, Turns(template, arguments, self.ends), rendered)

    def closed(self, rendered: Rendered, after: str = "") -> list[int]:
        """An end token at the text's end gets its id, even from a tokenizer that only finds it after a space."""
        token_ids = self.encoder.tokens(rendered, self.max_length, after)
        end = self.ends.last_of(rendered.text)
        if not end or len(token_ids) > self.max_length or token_ids[-1:] == [self.ends.ids[end]]:
            return token_ids
        bare = Rendered(rendered.text.removesuffix(end), rendered.is_escaped)
        return [*self.encoder.tokens(bare, self.max_length, after), self.ends.ids[end]]

    def covered(self, prompt_ids: list[int], token_ids: list[int]) -> int:
        """How many of `token_ids` are wholly the prompt's, whose end may be cut otherwise once an answer follows."""
        count = common_prefix(prompt_ids, token_ids)
        rest = "".join(self.tokenizer.convert_ids_to_tokens(prompt_ids[count:]))
        while rest and count < len(token_ids):
            if not rest.startswith(piece := self.tokenizer.convert_ids_to_tokens(token_ids[count])):
                break
            rest, count = rest.removeprefix(piece), count + 1
        return count

    def _opened(self, text: str, encode: Callable[[str], list[int]]) -> list[int]:
        """Plain text, in which markers are meant, with one BOS if it or the tokenizer has any."""
        bos = self.tokenizer.bos_token
        if bos and text.lstrip().startswith(bos):
            text = text.lstrip()
            while text.startswith(bos * 2):
                text = text.removeprefix(bos)
        first, token_ids = self.encoder.first_ids, encode(text)
        return token_ids if token_ids[: len(first)] == first else first + token_ids

    def _with_one_end(self, text: str) -> str:
        end = self.ends.usual
        while found := self.ends.last_of(text.rstrip()):
            text, end = text.rstrip().removesuffix(found), found
        return text + end

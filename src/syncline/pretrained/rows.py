"""The tensors that have a row for each token, with some rows added or replaced as they are read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from syncline.checkpoint.model_files import read_model_files, settings_in
from syncline.checkpoint.stored import Stored, split_name
from syncline.checkpoint.tensorfile import PIECE_NUMEL
from syncline.data.tokens.markers import OWN_TOKENS
from syncline.errors import InputError
from syncline.models.spec import ModelSpec
from syncline.models.vocabulary import AddedTokens
from syncline.shards.box import Box
from syncline.shards.files import ADDED_TOKENS, TOKENIZER_BACKEND, TOKENIZER_CONFIG
from syncline.shards.planner import cut


@dataclass(frozen=True)
class _WithRows:
    base: Stored
    tokens: Sequence[int]
    rows: Callable[[], Tensor]  # one for each of `tokens`

    def __call__(self, box: Box, out: Tensor) -> None:
        self.base.read_into(box, out)
        top, bottom = box.start[0], box.stop[0]
        if held := [index for index, token in enumerate(self.tokens) if top <= token < bottom]:
            rows, columns = self.rows(), tuple(map(slice, box.start[1:], box.stop[1:]))
            for index in held:
                out[self.tokens[index] - top].copy_(rows[index][columns])


@dataclass
class _Mean:
    base: Stored
    old_rows: int
    count: int

    def __call__(self) -> Tensor:
        return self._row.expand(self.count, *self._row.shape)

    @cached_property
    def _row(self) -> Tensor:
        # In float64, so that the rounded result doesn't depend on the order of the sum.
        whole, total = Box.whole(self.base.shape), torch.zeros(self.base.shape[1:], dtype=torch.float64)
        for box in cut(whole.along(0, range(self.old_rows)), PIECE_NUMEL):
            total[box.within(whole)[1:]] += self.base.read(box, torch.float64).sum(0)
        return (total / self.old_rows).float()


def with_rows(base: Stored, tokens: Sequence[int], rows: Callable[[], Tensor]) -> Stored:
    """Every row beyond the end of `base` must be among them."""
    shape = (max(base.shape[0], max(tokens) + 1), *base.shape[1:])
    return Stored.whole(shape, torch.float32, _WithRows(base, tokens, rows))


def tokens_new_to(place: str, folder: Path, spec: ModelSpec) -> AddedTokens | None:
    """Those of the model's new tokens that the tokenizer in `folder` lacks. Refuses one whose own are other tokens."""
    settings = settings_in(read_model_files(folder, [TOKENIZER_CONFIG]), TOKENIZER_CONFIG)
    own, new = settings.get(OWN_TOKENS, []), spec.added.new if spec.added else ()
    if not (own or new) or (theirs := _added_in(folder)) is None:
        return None
    ours = spec.load_tokenizer().get_vocab()
    for text, token in sorted(theirs.items(), key=lambda item: item[1]):
        if ours.get(text) != token and (token in new or text in own):
            raise InputError(
                f"{place} has the token {text!r} as id {token}, and this run doesn't. Set model.add_tokens and "
                "model.eos_token as that run did, with any more tokens after those."
            )
    lacking = tuple(sorted({*new} - {*theirs.values()}))
    return replace(spec.added, new=lacking, old_rows=lacking[0]) if spec.added and lacking else None


def _added_in(folder: Path) -> dict[str, int] | None:
    """None if it has no tokenizer. Loading one could run code that the user never trusted."""
    files = read_model_files(folder, [TOKENIZER_CONFIG, TOKENIZER_BACKEND, ADDED_TOKENS])
    decoder = settings_in(files, TOKENIZER_CONFIG).get("added_tokens_decoder")
    if decoder is None and not files.keys() - {TOKENIZER_CONFIG}:
        return None
    listed = settings_in(files, TOKENIZER_BACKEND).get("added_tokens", [])
    listed += [{**token, "id": int(index)} for index, token in (decoder or {}).items()]
    return settings_in(files, ADDED_TOKENS) | {token["content"]: token["id"] for token in listed}


def with_mean_rows(
    tensors: Mapping[str, Stored], spec: ModelSpec, tokens: Sequence[int], old_rows: int
) -> dict[str, Stored]:
    """An optimizer's moments too. Tied tensors stay one. One that is too short stays as it is, to be refused."""
    names = spec.token_tensors if tokens else ()
    tables = {name: each for name, each in tensors.items() if split_name(name)[0] in names}
    changed = {
        id(each): with_rows(each, tokens, _Mean(each, old_rows, len(tokens)))
        for each in tables.values()
        if each.shape[0] >= old_rows and {*range(each.shape[0], max(tokens))} <= {*tokens}
    }
    return {**tensors, **{name: changed.get(id(each), each) for name, each in tables.items()}}

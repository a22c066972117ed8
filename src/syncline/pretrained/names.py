"""Stored tensors under the names that the decoder has for them, however they were saved."""

import copy
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

from torch import Tensor

from syncline.checkpoint.stored import Stored, assembled
from syncline.errors import InputError
from syncline.models.conversion import Conversion
from syncline.models.multimodal import text_prefixes, whole_model
from syncline.models.paths import tensor_shapes
from syncline.models.skeleton import is_transposed, module_name
from syncline.models.spec import SCORE, ModelSpec
from syncline.shards.assembly import Assembly, Shapes, compose, reverse

_DERIVED = re.compile(r"rotary_emb\.inv_freq|(^|\.)position_ids$")
_KEPT = 4
_kept: dict[tuple[Any, ...], "Names"] = {}


class Match(NamedTuple):
    found: dict[str, Assembly]  # the text model's tensors, by the decoder's name
    skipped: dict[str, str]  # the other stored tensors, each with the name that the model would have for it


def names_of(spec: ModelSpec) -> "Names":
    """Kept, with its last match, since a large mixture of experts takes seconds."""
    config = copy.deepcopy(spec.config)
    if spec.tied_in_files:
        config.tie_word_embeddings = True
    spec = replace(spec.with_frozen_tower(), config=config, lora=None, token_rows={}, scores=False)
    key = (spec.source.path, spec.general, spec.skeleton, spec.multimodal and whole_model(spec.multimodal))
    if key not in _kept:
        if len(_kept) >= _KEPT:
            _kept.clear()
        _kept[key] = Names(spec)
    return _kept[key]


class Names:
    """Translates between a model's files, transformers' model and the decoder. Get one from `names_of`."""

    def __init__(self, spec: ModelSpec) -> None:
        self._spec, self._last = spec, (dict[str, tuple[int, ...]](), Match({}, {}))
        self._text = Conversion(model := self._spec.skeleton)
        self._whole = Conversion(whole_model(spec.multimodal)) if spec.multimodal else None
        self._prefixes = text_prefixes(self._whole.model, model) if self._whole else {}
        self.embedding = f"{module_name(model, model.get_input_embeddings())}.weight"
        self.head = f"{module_name(model, model.get_output_embeddings())}.weight"

    def match(self, shapes: Shapes) -> Match:
        """What from_pretrained makes of stored tensors of these shapes."""
        try:
            if shapes != self._last[0]:
                self._last = dict(shapes), self._match(shapes)
        except InputError as error:
            raise InputError(f"{self._spec.source.path}: {error}") from None
        return self._last[1]

    def tensors(self, stored: Mapping[str, Stored]) -> dict[str, Stored]:
        """The skipped ones too. Where one of several tied tensors is stored, all are given."""
        found, skipped = self.match({name: each.shape for name, each in stored.items()})
        tensors = {new: stored[name] for name, new in skipped.items()}
        tensors |= {name: assembled(each, stored) for name, each in found.items()}
        for group in self.tied:
            if either := next((tensors[name] for name in group if name in tensors), None):
                tensors = dict.fromkeys(group, either) | tensors
        return tensors

    def of_loaded(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Tensors that are named and shaped as in transformers' loaded model, as the decoder has them."""
        stored = {self.in_text(name): Stored.of(each) for name, each in tensors.items()}
        found = self._as_tuned({name: Assembly.copy_of(name, each.shape) for name, each in stored.items()})
        return {name: assembled(each, stored).read() for name, each in found.items()}

    def ours(self, name: str) -> str:
        """The decoder's name for a tensor of the model as PEFT knew it, under any release of transformers."""
        if name in self._tuned or name == SCORE:
            return name
        if self._whole and (whole := self._whole.rename(name)) in self._whole.tensors:
            name = self.in_text(whole)
        else:
            name = self._text.rename(name)
        parts = self._tuned_in_text[name].parts if name in self._tuned_in_text else []
        return parts[0].source if len(parts) == 1 else name

    def module_in_whole(self, module: str) -> str:
        """`in_whole`, for a module's name."""
        return self.in_whole(f"{module}.")[:-1]

    def in_whole(self, name: str) -> str:
        """The multimodal model's name, if there is one, for one of the text model's."""
        return name if self._is_in_tower(name) else _reprefixed(name, self._prefixes)

    def in_text(self, name: str) -> str:
        """The reverse."""
        return _reprefixed(name, {whole: text for text, whole in self._prefixes.items()})

    def is_expected(self, name: str) -> bool:
        """Whether transformers knows that a model's files may have this tensor."""
        if self._whole and (self._is_in_tower(name) or self._whole.ignores(self.in_whole(name))):
            return True
        return name in self._text.tensors or self._text.ignores(name) or self.is_derived(name)

    def is_derived(self, name: str) -> bool:
        """Whether it is a table that only old files have, and that the model computes."""
        return bool(_DERIVED.search(name))

    def is_transposed(self, weight: str) -> bool:
        return is_transposed(self._text.model, weight.rpartition(".")[0])

    @cached_property
    def tied(self) -> list[list[str]]:
        """The names of each tensor that has several, if config.json is followed. The embedding's is first."""
        names = defaultdict(list)
        for name in sorted(self._text.tensors, key=lambda name: name != self.embedding):
            names[id(self._text.tensors[name])].append(name)
        return [group for group in names.values() if len(group) > 1]

    def _is_in_tower(self, name: str) -> bool:
        return self._whole is not None and self._whole.has_part(name) and not self._text.has_part(name)

    def _match(self, shapes: Shapes) -> Match:
        found, skipped, left = dict[str, Assembly](), dict[str, str](), list(shapes)
        if self._whole:
            wanted = {self.in_whole(name): name for name in self._text.tensors}
            in_whole, left = self._whole.convert(shapes, wanted)
            found = {wanted[name]: each for name, each in in_whole.items()}
        # A file that has the tuned path's own names needs no conversion, and its faults are told by those names.
        own = {name: Assembly.copy_of(name, shapes[name]) for name in left if name in self._tuned}
        in_text, left = self._text.convert({n: shapes[n] for n in left if n not in own}, self._text.tensors)
        found = self._as_tuned(in_text | found) | own
        for name in left:
            skipped[name] = self.in_text(self._whole.rename(name)) if self._whole else self._text.rename(name)
        return Match(found, skipped)

    @cached_property
    def _tuned(self) -> Shapes:
        """The decoder's tensors, unless they are simply transformers'."""
        return {} if self._spec.general else tensor_shapes(self._spec)

    @cached_property
    def _tuned_in_text(self) -> dict[str, Assembly]:
        """Those of transformers' tensors that the decoder has under other names, or in parts."""
        others = {name: shape for name, shape in self._tuned.items() if name not in self._text.tensors}
        return self._text.convert(others, self._text.tensors)[0]

    def _as_tuned(self, found: Mapping[str, Assembly]) -> dict[str, Assembly]:
        differing = {name: self._tuned_in_text[name] for name in found if name in self._tuned_in_text}
        for name, needed in differing.items():
            if found[name].shape != needed.shape:
                raise InputError(
                    f"its tensors make up {name} as {list(found[name].shape)}, and the model needs "
                    f"{list(needed.shape)}. One is missing, or has the wrong shape."
                )
        same = {name: each for name, each in found.items() if name not in differing}
        return same | compose(reverse(differing, self._tuned), found)


def _reprefixed(name: str, prefixes: Mapping[str, str]) -> str:
    return next((new + name.removeprefix(old) for old, new in prefixes.items() if name.startswith(old)), name)

"""The rows of one source or of several, numbered one source after another."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any, Generic

import numpy as np

from syncline.data.table import whole_key
from syncline.data.tokenised import T, Tokenised
from syncline.samples import Prompt


class Mixture(Generic[T]):
    """Its prompts or examples say which source they are from."""

    def __init__(self, parts: Sequence[Tokenised[T]]) -> None:
        self.parts = list(parts)
        self.sources = [part.rows.source for part in parts]
        self.key = whole_key(parts[0].rows.key)
        self._starts = [0, *accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self._starts[-1]

    def __getitem__(self, index: int) -> T | None:
        """None if the row is to be skipped."""
        part, row = self.locate(index)
        item: Any = part[row]
        name, key = part.rows.source.name, part.rows.key
        if isinstance(item, Prompt):
            item = replace(item, source=name, source_key=key, offset=index - row)
        elif item is not None:
            item = replace(item, source=name)
        return item

    @property
    def spans(self) -> list[range]:
        """Of each source's rows."""
        return [range(*ends) for ends in pairwise(self._starts)]

    @property
    def listed(self) -> list[str]:
        """The names of the sources that get metrics of their own. One that is given alone has none."""
        return [source.name for source in self.sources if source.is_listed]

    @property
    def weights(self) -> list[float] | None:
        """None if no source has one."""
        given = [source.weight for source in self.sources]
        return [weight or 1 for weight in given] if any(given) else None

    @property
    def keep_text_after_system(self) -> list[bool]:
        """Of each source. There data.chat decides what the model is shown, though no row's digest says so."""
        return [bool(part.defaults.system_prompt) and part.defaults.keeps_text for part in self.parts]

    @property
    def digests(self) -> np.ndarray:
        own = [part.rows.digests for part in self.parts]
        return own[0] if len(own) == 1 else np.concatenate(own)

    def source_of(self, index: int) -> int:
        return bisect_right(self._starts, index, hi=len(self.parts)) - 1

    def locate(self, index: int) -> tuple[Tokenised[T], int]:
        """The source that has the row, and its index there."""
        number = self.source_of(index)
        return self.parts[number], index - self._starts[number]

    def place(self, index: int) -> str:
        part, row = self.locate(index)
        return part.rows.place(row)

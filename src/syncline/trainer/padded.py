"""A micro-batch as rows of one width, for a model on the general path."""

import numpy as np
import torch

from syncline.models.general.decoder import Padded
from syncline.models.layers.head import Targets
from syncline.models.pass_pictures import PassPictures
from syncline.packed import TOKEN, PackedBatch
from syncline.parallel.device import upload
from syncline.trainer.targets import BatchTargets


class PaddedRows:
    """A row for each sequence that isn't the start of another. As in a `Tree`, no sequences give one token."""

    def __init__(self, batch: PackedBatch) -> None:
        batch = batch or PackedBatch.of([([0], [0], None)])
        inputs, paths, located, firsts = batch.inputs(), batch.paths(), batch.located(), list[int]()
        row_of = np.empty(len(batch), dtype=np.int64)
        for index in sorted(range(len(batch)), key=paths.__getitem__, reverse=True):
            if not (firsts and paths[firsts[-1]].startswith(paths[index])):
                firsts.append(index)
            row_of[index] = len(firsts) - 1
        rows, self._pictures = [inputs[index] for index in firsts], PassPictures()
        self._width = width = max(1, max(map(len, rows)) // TOKEN.itemsize)
        for index in firsts if any(located) else ():
            self._pictures.add(located[index], 0, width)
        # With the last token again: some models make a mask of their own from a padding token.
        self.token_ids = np.concatenate(
            [
                np.pad(
                    own := np.frombuffer(row or bytes(TOKEN.itemsize), TOKEN), (0, width - len(own)), "edge"
                )
                for row in rows
            ]
        ).astype(np.int64)
        self.size = len(self.token_ids)
        starts = row_of * width + np.array([len(each) // TOKEN.itemsize for each in batch.prompts]) - 1
        self._targets = BatchTargets(batch, starts.repeat(batch.target_counts) + batch.targets)
        self.in_order = self._targets.in_order

    def pack(
        self, device: torch.device, routing: None = None, entropies: bool = False
    ) -> tuple[Padded, list[Targets]]:
        padded = Padded(upload(self.token_ids, device), self._width, self._pictures.seen(device))
        return padded, self._targets.on(device, entropies)

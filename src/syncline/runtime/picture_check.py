"""Refuses a batch whose pictures a role can't read, on the controller. On a rank, that would end the run."""

import numpy as np

from syncline.errors import InputError
from syncline.models.processor import Processor
from syncline.packed import TOKEN, PackedBatch, starts
from syncline.pictures import PictureError
from syncline.placeholders import Shown, reached
from syncline.topology.topology import Role


class PictureCheck:
    def __init__(self, role: Role, processor: Processor) -> None:
        self._processor, self._path = processor, role.spec.source.path
        self._key = f"{role.key}.model".removeprefix(".")

    def require(self, batch: PackedBatch) -> None:
        for shown in dict.fromkeys(each for pictures in batch.pictures for each in pictures):
            self._require_alike(shown)
        if (token_id := self._processor.token_id) is not None:
            self._require_placeholders(batch, token_id)

    def _require_alike(self, given: Shown) -> None:
        """It reads the policy's ids, so its processor must give a picture the same tokens."""
        try:
            _, own = self._processor.show(given.picture)
        except PictureError as error:
            raise InputError(f"{self._key}: a sample's picture {error}") from None
        if own != given:
            raise InputError(
                f"{self._key}: a sample has {_text(given)} for a picture, and the processor of {self._path} gives it "
                f"{_text(own)}. Set {self._key}.processor so that they agree, or use a model of the policy's family."
            )

    def _require_placeholders(self, batch: PackedBatch, token_id: int) -> None:
        """Where there is no picture, a placeholder that is scored is a token like any other."""
        is_given = batch.token_ids == token_id
        at_targets = starts(batch.lengths).repeat(batch.target_counts) + batch.targets
        owners = np.arange(len(batch)).repeat(batch.lengths)
        scored = set(owners[at_targets[is_given[at_targets]]].tolist())
        is_given[at_targets] = False
        counts = np.bincount(owners[is_given], minlength=len(batch)).tolist()
        in_prompt = {p: int((np.frombuffer(p, TOKEN) == token_id).sum()) for p in set(batch.prompts)}
        for index, (prompt, pictures) in enumerate(zip(batch.prompts, batch.pictures, strict=True)):
            if pictures and index in scored:
                raise InputError(
                    f"Sample {batch.indices[index]} would be scored on a picture's tokens (id {token_id}). Leave "
                    "them out of its `sampled`, or move them to its prompt_ids."
                )
            try:
                if count := in_prompt[prompt] + counts[index]:
                    reached([token_id] * count, pictures, token_id)
            except PictureError as error:
                raise InputError(
                    f"Sample {batch.indices[index]} {error}. Keep a sample's `pictures` with its ids."
                ) from None


def _text(shown: Shown) -> str:
    grid = " in a grid of {} by {}".format(*shown.grid) if shown.grid else ""
    return f"{shown.tokens} tokens of id {shown.token_id}{grid}"

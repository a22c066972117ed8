"""A sequence classifier that our own decoder can't run, scored by transformers' code."""

from collections.abc import Iterator, Sequence
from itertools import groupby

import torch
import transformers

from syncline.errors import InputError
from syncline.models.classifier import Classifier
from syncline.models.hub import blame

# Padding on the right changes nothing in these. Others, such as XLNet, are batched only with equal lengths.
_PADDABLE = {
    "albert",
    "bert",
    "deberta",
    "deberta-v2",
    "distilbert",
    "electra",
    "gpt2",
    "gpt_neox",
    "modernbert",
    "roberta",
    "xlm-roberta",
}
_BATCH_TOKENS = 8192


class TransformersClassifier:
    """A classifier of any family, run whole on one device by transformers."""

    def __init__(self, classifier: Classifier, device: torch.device, dtype: torch.dtype) -> None:
        transformers.utils.logging.disable_progress_bar()
        with blame(classifier.place, "its weights can't be loaded"):
            model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                classifier.folder,
                dtype=dtype,
                trust_remote_code=classifier.source.trust_remote_code,
                output_loading_info=True,
            )
        if missing := report["missing_keys"]:
            raise InputError(
                f"{classifier.place}: its files lack {min(missing)}, so its scores would be random. "
                "Use a trained classifier."
            )
        self._model, self._device, self._label = model.to(device).eval(), device, classifier.label
        self._pad = model.config.get_text_config().pad_token_id

    @torch.no_grad()
    def scores(self, sequences: Sequence[list[int]]) -> list[float]:
        scores: dict[int, float] = {}
        for batch in self._batches(sequences):
            rows = [sequences[index] for index in batch]
            width = max(map(len, rows))
            inputs = {
                "input_ids": [row + [self._pad] * (width - len(row)) for row in rows],
                "attention_mask": [[1] * len(row) + [0] * (width - len(row)) for row in rows],
            }
            output = self._model(
                **{key: torch.tensor(value, device=self._device) for key, value in inputs.items()}
            )
            scores.update(zip(batch, output.logits[:, self._label].float().tolist(), strict=True))
        return [scores[index] for index in range(len(sequences))]

    def _batches(self, sequences: Sequence[list[int]]) -> Iterator[list[int]]:
        order = sorted(range(len(sequences)), key=lambda index: len(sequences[index]))
        pads = self._model.config.model_type in _PADDABLE
        for _, run in groupby(order, lambda index: pads or len(sequences[index])):
            alike = list(run)
            # A decoder finds each row's end by the padding token, and without one takes only single rows.
            size = 1 if self._pad is None else max(1, _BATCH_TOKENS // len(sequences[alike[-1]]))
            yield from (alike[start : start + size] for start in range(0, len(alike), size))

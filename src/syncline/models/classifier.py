"""A transformers sequence classifier that serves as a reward, and stock transformers to run one of any family."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download

from syncline.config.inputs import ModelConfig
from syncline.data.transcripts import Transcriber
from syncline.errors import InputError
from syncline.models.spec import ModelSpec, find_model
from syncline.models.templates import pin_templates

SCORES_AFTER_EOS = "scores_after_eos"  # in config.json: it was trained on texts that end with the end token
_TEXT_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
_WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")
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


@dataclass(frozen=True)
class Classifier:
    place: str  # its entry in the config, for messages
    source: ModelConfig
    folder: Path
    config: Any  # transformers' config
    label: int  # which of its outputs is the score
    started: datetime | None = None  # of the run, for its chat template

    def load_tokenizer(self) -> Any:
        with _blame(self.place, "its tokenizer can't be loaded"):
            tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise InputError(f"{self.place}: it has no tokenizer files. Save the tokenizer there too.")
        pin_templates(tokenizer, self.started or datetime.now())
        return tokenizer

    def max_length(self, tokenizer: Any) -> int:
        config = self.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None)
        if positions is None or positions <= 0:
            return tokenizer.model_max_length
        if self.config.model_type in ("roberta", "xlm-roberta", "camembert", "longformer", "mpnet"):
            return positions - config.pad_token_id - 1  # their positions start after the padding's
        return positions

    def transcriber(self, name: str) -> Transcriber:
        """`name` is the reward's."""
        tokenizer, closes_text = self.load_tokenizer(), getattr(self.config, SCORES_AFTER_EOS, False)
        return Transcriber(name, tokenizer, self.max_length(tokenizer), closes_text)

    def count_parameters(self) -> int:
        with _blame(self.place, "transformers can't build it"), torch.device("meta"):
            return transformers.AutoModelForSequenceClassification.from_config(self.config).num_parameters()

    def fetch_weights(self) -> None:
        for pattern in _WEIGHT_FILES:
            if not os.path.isdir(self.source.path):
                _download(self.place, self.source.path, self.folder.name, [pattern])
            if any(self.folder.glob(pattern)):
                return
        raise InputError(f"{self.place}: it has no weights. Give a folder written by save_pretrained.")

    def as_decoder(self) -> ModelSpec | None:
        """The same model for our own decoder, which can take any layout. None if only transformers can run it."""
        pickled = any(self.folder.glob(_WEIGHT_FILES[1])) and not any(self.folder.glob(_WEIGHT_FILES[0]))
        if self.config.num_labels == 1 and self.config.architectures and not pickled:
            with suppress(InputError):
                spec = find_model(ModelConfig(path=str(self.folder)))
                spec.config.tie_word_embeddings = False
                return ModelSpec(spec.source, spec.folder, spec.config, scores=True)
        return None


def find_classifier(place: str, source: ModelConfig, label: str | int | None) -> Classifier:
    """Reads its config, and downloads no weights."""
    folder = Path(source.path)
    if folder.is_dir():
        if source.revision is not None:
            raise InputError(f"{place}: args.revision has no effect on a folder. Remove it.")
    elif folder.is_absolute() or folder.exists():
        raise InputError(f"{place}: there is no such folder. Give a reward model's folder, or a hub id.")
    else:
        folder = _download(place, source.path, source.revision, _TEXT_FILES)
    if not (folder / "config.json").exists():
        fix = (
            f"Use {folder / 'final'}"
            if (folder / "final").is_dir()
            else "Give a folder written by save_pretrained"
        )
        raise InputError(f"{place}: it has no config.json. {fix}.")
    with _blame(place, "its config.json can't be used"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if config.architectures and not config.architectures[0].endswith("ForSequenceClassification"):
        raise InputError(
            f"{place}: it is a {config.architectures[0]}, not a sequence classifier. "
            "Train a reward model from it with algorithm.name=reward_model."
        )
    return Classifier(place, source, folder, config, _label_index(place, config, label))


def _label_index(place: str, config: Any, label: str | int | None) -> int:
    names = [config.id2label[index] for index in range(config.num_labels)]
    if label is None and len(names) == 1:
        return 0
    if label in names:
        return names.index(label)
    if type(label) is int and 0 <= label < len(names):
        return label
    fault = f"it has {len(names)} outputs" if label is None else f"it has no label {label!r}"
    raise InputError(
        f"{place}: {fault}. Set args.label to the one that is the score: {', '.join(names[:20])}."
    )


class StockClassifier:
    """The whole model, on one device."""

    def __init__(self, classifier: Classifier, device: torch.device, dtype: torch.dtype) -> None:
        transformers.utils.logging.disable_progress_bar()
        with _blame(classifier.place, "its weights can't be loaded"):
            model, report = transformers.AutoModelForSequenceClassification.from_pretrained(
                classifier.folder, dtype=dtype, trust_remote_code=False, output_loading_info=True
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


def _download(place: str, name: str, revision: str | None, patterns: list[str]) -> Path:
    with _blame(place, "no such folder, and the hub didn't give it. Check the name and your login"):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns))


@contextmanager
def _blame(place: str, fault: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(f"{place}: {fault} ({cause}).") from error

"""Finds the transformers sequence classifier that serves as a reward, and learns what needs no weights."""

import os
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import transformers

from syncline.config.inputs import ModelConfig
from syncline.data.transcripts import Transcriber
from syncline.errors import InputError
from syncline.models.finding import find_model
from syncline.models.hub import FETCH_AGAIN, blame, download_weights, find_folder
from syncline.models.processor import Processor
from syncline.models.remote import RemoteCode, find_code, needs_trust
from syncline.models.skeleton import skeleton
from syncline.models.spec import ModelSpec, classifier_name, load_tokenizer, reserved_positions
from syncline.models.templates import pin_templates
from syncline.models.variants import with_value_head
from syncline.shards.files import ADAPTER_CONFIG, CONFIG, auto_classes, first_file, weight_files

SCORES_AFTER_EOS = "scores_after_eos"  # in config.json: it was trained on texts that end with the end token


@dataclass(frozen=True)
class Classifier:
    place: str  # its entry in the config, for messages
    source: ModelConfig
    folder: Path
    code: RemoteCode | None = field(default=None, kw_only=True)  # if it has any, and that is trusted
    config: Any  # transformers' config
    label: int  # which of its outputs is the score
    decoder: ModelSpec | None  # the same model for our own decoder, if that can run it
    started: datetime | None = None  # of the run, for its chat template

    def load_tokenizer(self) -> Any:
        folder = self.decoder.tokenizer_folder if self.decoder else self.folder
        tokenizer = load_tokenizer(self.place, folder, self.config, self.source.trust_remote_code)
        pin_templates(tokenizer, self.started or datetime.now())
        return tokenizer

    def max_length(self, tokenizer: Any) -> int:
        if self.decoder and self.decoder.general:
            return self.decoder.context_length
        config = self.config.get_text_config()
        positions = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
        if positions is None or positions <= 0:
            return tokenizer.model_max_length
        return positions if self.decoder else positions - reserved_positions(self._skeleton())

    @property
    def pad_token_id(self) -> int | None:
        """A score is read at the last token that isn't this one."""
        return (self.config if _is_whole_model(self.config) else self.config.get_text_config()).pad_token_id

    def transcriber(self, name: str, processor: Processor | None = None) -> Transcriber:
        """`name` is the reward's."""
        tokenizer, closes_text = self.load_tokenizer(), getattr(self.config, SCORES_AFTER_EOS, False)
        return Transcriber(name, tokenizer, self.max_length(tokenizer), closes_text, processor)

    def count_parameters(self) -> int:
        return self._skeleton().num_parameters()

    def _skeleton(self) -> Any:
        """The model with no memory for its weights."""
        with blame(self.place, "transformers can't build it"):
            return skeleton(self.config, self.source.trust_remote_code, "AutoModelForSequenceClassification")

    def fetch_weights(self) -> None:
        if self.decoder is not None:
            return  # whose reader fetches them
        files = weight_files(self.folder)
        if not os.path.isdir(self.source.path):
            download_weights(self.place, self.source.path, self.folder, files)
        if first_file(self.folder, files) is None:
            raise InputError(
                f"{self.place}: it has no weights. Give a folder written by save_pretrained. {FETCH_AGAIN}"
            )


def find_classifier(place: str, source: ModelConfig, label: str | int | None) -> Classifier:
    """Reads its config, and downloads no weights."""
    folder = Path(source.path)
    if folder.is_dir():
        if source.revision is not None:
            raise InputError(f"{place}: args.revision has no effect on a folder. Remove it.")
    elif folder.is_absolute() or folder.exists():
        raise InputError(f"{place}: there is no such folder. Give a reward model's folder, or a hub id.")
    else:
        folder = find_folder(place, source.path, source.revision)
        source = source.model_copy(update={"revision": folder.name})  # the branch may move on
    if (folder / ADAPTER_CONFIG).exists():
        adapted = _adapted_decoder(place, source)
        index = _label_index(place, adapted.config, label)
        return Classifier(place, source, folder, adapted.config, index, adapted, code=adapted.code)
    code = find_code(place, folder) if source.trust_remote_code else None
    config, decoder = _read_config(place, folder, source.trust_remote_code), None
    if _is_whole_model(config):
        decoder = with_value_head(_found(place, source))
    elif config.num_labels == 1 and config.architectures:
        with suppress(InputError):
            # Off the tuned path, a classifier's head may be anything, and only its own class knows.
            decoder = None if (spec := find_model(source)).general else with_value_head(spec)
    return Classifier(place, source, folder, config, _label_index(place, config, label), decoder, code=code)


def _is_whole_model(config: Any) -> bool:
    """Whether it is our export of a vision model for which transformers has no classifier."""
    is_ours = getattr(config, SCORES_AFTER_EOS, False) and hasattr(config, "vision_config")
    return is_ours and classifier_name(config) is None


def _found(place: str, source: ModelConfig) -> ModelSpec:
    try:
        return find_model(source)
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _adapted_decoder(place: str, source: ModelConfig) -> ModelSpec:
    spec = _found(place, source)
    if spec.adapters[-1].config.get("task_type") == "CAUSAL_LM":
        raise InputError(
            f"{place}: it is a language model's adapter, not a sequence classifier's. "
            "Train a reward model from it with algorithm.name=reward_model."
        )
    spec.config.num_labels = 1
    if (spec.adapters[-1].config.get("auto_mapping") or {}).get(SCORES_AFTER_EOS):  # PEFT warns of other keys
        setattr(spec.config, SCORES_AFTER_EOS, True)
    return with_value_head(spec)


def _read_config(place: str, folder: Path, trust_remote_code: bool) -> Any:
    if not (folder / CONFIG).exists():
        fix = (
            f"Use {folder / 'final'}"
            if (folder / "final").is_dir()
            else "Give a folder written by save_pretrained"
        )
        raise InputError(f"{place}: it has no config.json. {fix}.")
    with blame(place, "its config.json can't be used"):
        try:
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)
        except ValueError as error:
            if not trust_remote_code and auto_classes(folder, [CONFIG]):
                raise needs_trust(place, "model") from error
            raise
    kinds = () if _is_whole_model(config) else config.architectures
    if kinds and not kinds[0].endswith("ForSequenceClassification"):
        raise InputError(
            f"{place}: it is a {config.architectures[0]}, not a sequence classifier. "
            "Train a reward model from it with algorithm.name=reward_model."
        )
    return config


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

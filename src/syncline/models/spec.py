"""Everything about a model that needs no weights."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES

from syncline.config.inputs import LoraConfig, ModelConfig
from syncline.config.text import read_text
from syncline.errors import InputError
from syncline.models.end_tokens import closing_token_ids
from syncline.models.hub import FETCH_AGAIN, blame, download_weights, read_json
from syncline.models.known import rope_settings
from syncline.models.peft import Adapter
from syncline.models.remote import RemoteCode, needs_trust
from syncline.models.skeleton import skeleton
from syncline.models.vision import Vision, vision_of
from syncline.models.vocabulary import SIZE_KEYS, AddedTokens, add_tokens, resized
from syncline.shards.files import (
    ADAPTER_FILES,
    GENERATION_CONFIG,
    PROCESSOR_FILES,
    TOKENIZER_CONFIG,
    auto_classes,
    first_file,
    is_adapter,
    weight_files,
)

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_CONTEXT_KEYS = (
    "max_position_embeddings",
    "n_positions",
    "max_seq_len",
    "max_target_positions",
    "seq_length",
)
_UNLIMITED_CONTEXT = 1 << 20  # of a model that has no limit, such as Mamba or BLOOM
SCORE = "score.weight"  # a reward model's head
# In an export's generation config: those in `eos_token_id` that are there only for its run's `rollout.stop`.
STOP_TOKEN_IDS = "rollout_stop_token_ids"


def classifier_name(config: Any) -> str | None:
    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING_NAMES.get(config.model_type)


@dataclass(frozen=True)
class ModelSpec:
    source: ModelConfig
    folder: Path  # the one that `source` names, which may be an adapter's
    code: RemoteCode | None = field(default=None, kw_only=True)  # if it has any, and that is trusted
    config: Any  # transformers' config of the text model
    scores: bool = False  # its head gives one number, as a reward model's does
    lora: LoraConfig | None = None
    adapter: Adapter | None = None  # in `folder`. It is merged into the weights as they are read
    base: "ModelSpec | None" = None  # what `adapter` names, unless it lies beside the weights
    tied_in_files: bool = False  # what config.json says, so one tensor may stand for embedding and head
    general: str | None = None  # why it takes the general path; None on the tuned one
    multimodal: Any = None  # the config of the model around the text model, if there is one
    quantization: dict[str, Any] | None = None  # its files' `quantization_config`
    added: AddedTokens | None = None  # what `source` adds, after any adapter
    is_resized: bool = False  # whether its vocabulary is larger than config.json says
    # With LoRA: the ids whose rows train, by their table's module. A tied head has the embedding's.
    token_rows: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    start: "ModelSpec | None" = None  # with `lora.adapter` merged in
    # Once its weights have been looked at: a hash of its vision tower's frozen tensors, or what is wrong with them.
    tower_digest: str = ""
    tower_fault: str | None = None
    rows_have_pictures: bool | None = None  # None if there are no rows to tell by

    def trains(self, name: str) -> bool:
        """Whether training changes the tensor of that name."""
        if self.in_tower(name) and not is_adapter(name):
            return self.source.tower == "full"
        return self.lora is None or is_adapter(name) or name == SCORE or self.lora.saves(name)

    @cached_property
    def vision(self) -> Vision | None:
        return self.multimodal and vision_of(self.multimodal)

    def in_tower(self, name: str) -> bool:
        """Of a tensor or a module, as transformers' whole model names it."""
        return self.vision is not None and name.removeprefix("model.").partition(".")[0] in self.vision.tower

    @cached_property
    def why_blind(self) -> str | None:
        """Why it can't read pictures, as a clause and then the fix."""
        if self.vision is None:
            kind = (
                f"pictures for a {self.multimodal.model_type} aren't supported" if self.multimodal else None
            )
            return f"{kind or 'it has no vision tower'}. Use one of the families in docs/pictures.md."
        if not first_file(self.folder_with(*PROCESSOR_FILES), PROCESSOR_FILES[:2]):
            return "it has no processor files. Save the model's processor in its folder too."
        if self.general and not self.vision.is_plain:
            return (
                f"its pictures need the tuned path, which it can't take: {self.general}. Use another model."
            )
        return self.tower_fault

    def with_frozen_tower(self) -> "ModelSpec":
        return replace(self, source=self.source.model_copy(update={"tower": "frozen"}))

    @property
    def context_length(self) -> int:
        """Dynamic scaling and longrope don't lengthen it: they would make a sample's log-probs depend on its batch."""
        config = self.config
        longest = next(filter(None, (getattr(config, key, None) for key in _CONTEXT_KEYS)), 0)
        if longest <= 0:
            return _UNLIMITED_CONTEXT
        if self.general:
            longest -= reserved_positions(self.skeleton)
        for rope in rope_settings(config):
            factor = rope.get("factor") or 1
            if rope.get("rope_type") == "longrope":
                return int(min(longest, rope.get("original_max_position_embeddings") or longest))
            if rope.get("rope_type") == "yarn":
                longest = max(longest, rope["original_max_position_embeddings"] * factor)
            elif rope.get("rope_type") == "linear" and config.model_type != "gemma3_text":  # which has it in
                longest = max(longest, config.max_position_embeddings * factor)
        return int(longest)

    @property
    def skeleton(self) -> Any:
        """transformers' causal model, with no weights."""
        with blame(self.place, "transformers can't build it"):
            return skeleton(self.config, self.source.trust_remote_code)

    @property
    def token_tensors(self) -> list[str]:
        """Those with a row for each token: the embedding, and the head's weight and bias."""
        size = self.config.vocab_size
        ours = self.skeleton.state_dict()
        larger = replace(self, config=resized(self.config, size + 1)).skeleton.state_dict()
        names = [name for name, tensor in ours.items() if tensor.shape != larger[name].shape]
        if not names or any(larger[name].shape != (size + 1, *ours[name].shape[1:]) for name in names):
            raise InputError(
                f"model.add_tokens: {self.source.path} has no table with just one row for each token, so it can't "
                "take new ones. Remove it, and any new model.eos_token."
            )
        return names

    def with_vocab_size(self, size: int) -> "ModelSpec":
        """With at least that many rows."""
        if size <= self.config.vocab_size:
            return self
        if len({getattr(self.config, key) for key in SIZE_KEYS if hasattr(self.config, key)}) > 1:
            raise InputError(
                f"model.add_tokens: the tables of {self.source.path} differ in size, so it can't take new tokens. "
                "Remove it, and any new model.eos_token."
            )
        multimodal = self.multimodal and resized(self.multimodal, size)
        return replace(self, config=resized(self.config, size), multimodal=multimodal, is_resized=True)

    @property
    def own_classes(self) -> dict[str, str]:
        """Its `auto_map`, if the model that runs is its own code's."""
        auto_map = getattr(self.config, "auto_map", None) or {}
        return auto_map if self.code and "AutoModelForCausalLM" in auto_map else {}

    @property
    def classifier(self) -> str | None:
        """The name of the class that would load a reward model made from it."""
        if self.own_classes:
            return self.own_classes.get("AutoModelForSequenceClassification", "").rpartition(".")[2] or None
        return classifier_name(self.config)

    @property
    def tied(self) -> bool:
        return bool(getattr(self.config, "tie_word_embeddings", False))

    @property
    def head_dim(self) -> int:
        config = self.config
        return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads

    @property
    def chain(self) -> list["ModelSpec"]:
        """This model, then its base if it is a lone adapter, and so on."""
        return [self, *(self.base.chain if self.base else [])]

    @property
    def adapters(self) -> list[Adapter]:
        """In the order in which they apply."""
        return [each.adapter for each in reversed(self.chain) if each.adapter]

    @property
    def config_folder(self) -> Path:
        return self.chain[-1].folder

    @property
    def tokenizer_folder(self) -> Path:
        return self.folder_with(*_TOKENIZER_FILES)

    def folder_with(self, *names: str) -> Path:
        """An adapter's own file comes before its base's."""
        return next(
            (each.folder for each in self.chain if first_file(each.folder, names)), self.config_folder
        )

    @property
    def untied(self) -> bool:
        """Whether config.json ties the head to the embedding, although their values differ."""
        return self.tied_in_files and not self.tied and not self.scores

    @cached_property
    def weights_folder(self) -> Path:
        """Where the weights are, without any adapter's. What is on the hub is downloaded, adapters too."""
        self.fetch_own_weights()
        return self.base.weights_folder if self.base else self.folder

    def fetch_own_weights(self) -> None:
        if self.commit is not None:
            files = ADAPTER_FILES if self.base else weight_files(self.folder)
            download_weights(self.place, self.source.path, self.folder, files)

    @property
    def commit(self) -> str | None:
        """Of a hub model, whose folder is named after it."""
        return None if Path(self.source.path).expanduser().is_dir() else self.folder.name

    @property
    def place(self) -> str:
        """Starts a message about it."""
        return f"model: {self.source.path}"

    def load_tokenizer(self) -> Any:
        tokenizer = self.stored_tokenizer()
        if self.source.tokens:
            add_tokens(tokenizer, self.source)
        if (template := self.source.chat_template) is not None:
            is_text = "{{" in template or "{%" in template
            tokenizer.chat_template = template if is_text else read_text(Path(template), template)
        elif self._takes_processors_template or (self.multimodal and not tokenizer.chat_template):
            tokenizer.chat_template = self._processors_template() or tokenizer.chat_template
        return tokenizer

    def stored_tokenizer(self) -> Any:
        config = self.multimodal or self.config
        return load_tokenizer(self.place, self.tokenizer_folder, config, self.source.trust_remote_code)

    @property
    def _takes_processors_template(self) -> bool:
        """For text the tokenizer's is better, as a processor's may show no tools."""
        is_asked = self.rows_have_pictures is not False or self.source.changed("tower", "processor")
        return bool(self.vision and is_asked)

    def _processors_template(self) -> str | None:
        """From the files that a processor prefers to chat_template.jinja, and that a tokenizer doesn't read."""
        for path in (self.tokenizer_folder / name for name in (PROCESSOR_FILES[0], "chat_template.json")):
            if path.exists() and (template := read_json(self.place, path).get("chat_template")):
                return template
        return None

    def end_token_ids(self, tokenizer: Any) -> frozenset[int]:
        """Every token that the config, the generation config, the tokenizer or its template ends an answer with."""
        found = {token for token in closing_token_ids(tokenizer) if token < self.config.vocab_size}
        for holder in (self.config, self.multimodal, tokenizer):
            found.update(token_ids(getattr(holder, "eos_token_id", None)))
        if (path := self.folder_with(GENERATION_CONFIG) / GENERATION_CONFIG).exists():
            with blame(self.place, "its generation_config.json can't be read", FETCH_AGAIN):
                settings = json.loads(path.read_bytes())
                found |= set(token_ids(settings.get("eos_token_id"))) - set(settings.get(STOP_TOKEN_IDS, ()))
        return frozenset(found)


def token_ids(setting: int | list[int] | None) -> list[int]:
    return setting if isinstance(setting, list) else [] if setting is None else [setting]


def reserved_positions(model: Any) -> int:
    """Where a table of positions has a row for padding, as RoBERTa's has, they start after that row."""
    padding = [
        index
        for name, module in model.named_modules()
        if name.endswith("position_embeddings")
        and (index := getattr(module, "padding_idx", None)) is not None
    ]
    return max(padding, default=-1) + 1


def load_tokenizer(place: str, folder: Path, config: Any, trust_remote_code: bool) -> Any:
    with blame(place, "its tokenizer can't be loaded", FETCH_AGAIN):
        try:
            # With mistral_common installed, transformers would pick a class that has no chat template.
            tokenizer = transformers.AutoTokenizer.from_pretrained(
                folder, config=config, trust_remote_code=trust_remote_code, mistral_format=False
            )
        except Exception as error:
            if not trust_remote_code and auto_classes(folder, [TOKENIZER_CONFIG]):
                raise needs_trust(place, "tokenizer") from error
            raise
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise InputError(f"{place}: it has no tokenizer files. Save the tokenizer there too. {FETCH_AGAIN}")
    return tokenizer

"""PEFT's adapter_config.json."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from syncline.errors import InputError
from syncline.models.hub import read_json
from syncline.shards.files import ADAPTER_CONFIG

# These are honoured, or show in the stored tensors, or change nothing in a trained adapter. PEFT often
# gains variants of LoRA, so any other setting that is on is refused.
_KNOWN = {
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern", "use_rslora", "bias", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "trainable_token_indices", "init_lora_weights", "eva_config"),
    *("inference_mode", "lora_dropout", "fan_in_fan_out", "megatron_core", "qalora_group_size"),
}
# The others, such as PiSSA, also change the base.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
VOCAB_SIZE = "vocab_size"  # our mark under `auto_mapping`, if the run made the tables longer
MERGE = "Merge it with PEFT's merge_and_unload, and give that model."


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]

    @property
    def merge_settings(self) -> list[Any]:
        """All that decides, with its tensors, what it makes of its base."""
        keys = ("lora_alpha", "alpha_pattern", "use_rslora", "trainable_token_indices")
        return [
            *(self.config.get(key) or None for key in keys),
            sorted(self.config.get("modules_to_save") or ()),
        ]

    @property
    def vocab_size(self) -> int:
        """The fewest rows that its base's tables need. PEFT's users resize those before they load it."""
        tokens = self.config.get("trainable_token_indices") or []
        ids = [token for each in tokens.values() for token in each] if isinstance(tokens, dict) else tokens
        return max((self.config.get("auto_mapping") or {}).get(VOCAB_SIZE, 0), max(ids, default=-1) + 1)

    def scale(self, module: str, rank: int) -> float:
        patterns = self.config.get("alpha_pattern") or {}
        alphas = (alpha for key, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({key})", module))
        alpha = next(alphas, self.config.get("lora_alpha", 8))
        return alpha / (rank**0.5 if self.config.get("use_rslora") else rank)

    def has_copy_of(self, tensor: str) -> bool:
        """Whether the tensor is of a module that PEFT copied, which leaves one that was tied to it as it is."""
        return any(f"{module}." in tensor for module in self.config.get("modules_to_save") or ())

    def trained_tokens(self, module: str) -> list[int]:
        tokens = self.config.get("trainable_token_indices") or []
        if isinstance(tokens, dict):
            return next((ids for key, ids in tokens.items() if module.endswith(key)), [])
        return tokens


def read_adapter(place: str, folder: Path) -> Adapter | None:
    """Refuses one that isn't a sum of low-rank products and whole tensors."""
    if not (folder / ADAPTER_CONFIG).exists():
        return None
    config = read_json(place, folder / ADAPTER_CONFIG)
    refused = [key for key, value in config.items() if value and key not in _KNOWN]
    if config.get("init_lora_weights", True) not in _PLAIN_STARTS:
        refused.insert(0, "init_lora_weights")
    if config.get("peft_type") != "LORA":
        refused.insert(0, "peft_type")
    if refused:
        raise InputError(
            f"{place} is an adapter with {refused[0]}={config.get(refused[0])!r}, which isn't supported. {MERGE}"
        )
    return Adapter(folder, config)

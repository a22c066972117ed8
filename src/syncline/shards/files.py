"""The files of a Hugging Face model folder: those that hold its weights, and those that go with them."""

import json
import posixpath
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from syncline.errors import InputError

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_FILES = ("adapter_model.safetensors", "adapter_model.bin")
LORA_A, LORA_B = ".lora_A.weight", ".lora_B.weight"  # after a layer's name: its adapter's factors
# After a table's name: those of its rows that LoRA trains.
TOKEN_ROWS = ".token_adapter.trainable_tokens_delta"

CONFIG = "config.json"
GENERATION_CONFIG = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"
TOKENIZER_BACKEND = "tokenizer.json"
ADDED_TOKENS = "added_tokens.json"
NEEDED_TOKENIZER_FILES = (
    TOKENIZER_CONFIG,
    TOKENIZER_BACKEND,
    "chat_template.jinja",
    "additional_chat_templates/*.jinja",
)
# Files are taken by name, since a model's folder may also hold a trainer's state, data or credentials.
TOKENIZER_FILES = (
    *NEEDED_TOKENIZER_FILES,
    "tokenizer.[0-9]*.json",  # for one version of transformers
    "special_tokens_map.json",
    ADDED_TOKENS,
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "tokenizer.model.v[0-9]",
    "spiece.model",
    "sentencepiece*.model",
    "tiktoken.model",
    "*.tiktoken",
    "tekken.json",
    *("emoji.json", "normalizer.json", "prophetnet.tokenizer", "word_pronunciation.json", "word_shape.json"),
    *("source.spm", "target.spm", "target_vocab.json"),
    "tokenization_*.py",
    "chat_template.json",
)
CONFIG_FILES = (CONFIG, "configuration_*.py", "modeling_*.py")
LICENCE_FILES = ("LICEN[CS]E*", "NOTICE*", "Notice*", "USE_POLICY*")
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")
MODEL_FILES = (*CONFIG_FILES, GENERATION_CONFIG, *TOKENIZER_FILES, *PROCESSOR_FILES, *LICENCE_FILES)
_NAMING_CODE = (CONFIG, TOKENIZER_CONFIG, *PROCESSOR_FILES)
_RELATIVE_IMPORT = re.compile(rb"^\s*from\s+\.([\w.]*)\s+import\s+(\([^)]*|.*)", re.MULTILINE)
# An entry of a tokenizer's `vocab_files_names`.
_VOCABULARY = re.compile(rb"""["'](?:vocab|merges)_file["']\s*:\s*["'](\w[\w.-]*)["']""")


def weight_files(folder: Path) -> Sequence[str]:
    """The names of files and indexes that from_pretrained looks for. It takes the first that is there."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        if name := json.loads((folder / CONFIG).read_bytes())["transformers_weights"]:
            return [posixpath.normpath(name)]
    return (SINGLE, INDEX, "pytorch_model.bin", "pytorch_model.bin.index.json")


def auto_classes(folder: Path, configs: Sequence[str] = _NAMING_CODE) -> list[str]:
    """The classes that the `auto_map` of each of `configs` names, as MODULE.CLASS."""
    names = []
    for config in configs:
        with suppress(OSError, ValueError, KeyError, TypeError):
            auto_map = json.loads((folder / config).read_bytes())["auto_map"]
            for entry in auto_map.values() if isinstance(auto_map, dict) else auto_map:
                names += entry if isinstance(entry, list) else [entry]
    return [name for name in names if isinstance(name, str)]


def code_files(folder: Path, configs: Sequence[str] = _NAMING_CODE) -> list[str]:
    """The files of those classes, all that they import from the folder, and the vocabularies that they name."""
    modules = [name.partition(".")[0] for name in auto_classes(folder, configs)]
    waiting, found = [f"{module}.py" for module in modules if re.fullmatch(r"[\w-]+", module)], set()
    while waiting:
        if (file := waiting.pop()) in found or not (folder / file).is_file():
            continue
        found.add(file)
        code = (folder / file).read_bytes() if file.endswith(".py") else b""
        waiting += [name.decode() for name in _VOCABULARY.findall(code)]
        for module, names in _RELATIVE_IMPORT.findall(code):
            for each in [module] if module else re.findall(rb"\w+", names):
                if not each.startswith(b"."):
                    waiting.append(posixpath.join(posixpath.dirname(file), *each.decode().split(".")) + ".py")
    return sorted(found)


def first_file(folder: Path, names: Sequence[str]) -> str | None:
    """A link whose target is gone counts, or an older file beside it would be taken for the model."""
    return next((name for name in names if (folder / name).exists() or (folder / name).is_symlink()), None)


def is_adapter(tensor: str) -> bool:
    return ".lora_" in tensor or tensor.endswith(TOKEN_ROWS)


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def read_index(path: Path) -> dict[str, str]:
    """The file of each tensor."""
    try:
        file_of = dict(json.loads(path.read_bytes())["weight_map"])
        return {name: posixpath.normpath(file) for name, file in file_of.items()}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path}: not a JSON index with a weight_map ({error}). Fetch it again.") from error

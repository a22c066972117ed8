"""A dataset on the Hugging Face Hub, as of one commit."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from syncline.config.paths import hub_dataset
from syncline.data.sources.arrow import read_dataset
from syncline.data.sources.files import Part, default_split, leave_out, sliced
from syncline.data.sources.sizes import check_files
from syncline.data.table import Reading, Table, is_held_out, whole_key
from syncline.errors import InputError

_COMMIT = re.compile(r"[0-9a-f]{40}")
# A split, or a slice of one whose start can be found without counting the rows.
_STREAMABLE = re.compile(r"(?P<split>[\w.]*)(\[((?P<start>\d+)|0%)?:.*\])?")


def revision_key(key: str) -> str:
    if key != whole_key(key):
        return f"{key}.revision"
    return "data.eval_revision" if is_held_out(key) else "data.revision"


def read_hub(hub: re.Match[str], reading: Reading) -> Table:
    """`hub` has the `name`, `subset` and `split` that the config gives."""
    source, split, key, revision = hub[0], hub["split"], reading.key, reading.revision
    try:
        builder = _builder_of(hub, reading)
        is_cached = Path(builder.cache_dir).is_dir()
        first_part = _STREAMABLE.fullmatch((split or "").partition("+")[0].strip())
        streamed = first_part if reading.is_glance and not is_cached else None
        if streamed:
            loaded = builder.as_streaming_dataset(streamed["split"] or None)
            loaded = loaded.skip(int(streamed["start"])) if streamed["start"] else loaded
        else:
            if not is_cached:
                check_files(_downloaded(builder, f"{key}={source}"), keeps_all=False)
            builder.download_and_prepare()
            if rest := _not_held_out(hub, builder, reading):
                split, source = rest, f"{source.partition('@')[0]}@{rest}"
            loaded = builder.as_dataset(split=split)
    except InputError:
        raise
    except Exception as error:  # the hub, the network and each file format raise their own kinds
        pinned = f" at {revision_key(key)}={revision}" if revision else ""
        cause = f" ({error.__cause__!s:.500})" if type(error).__name__ == "DatasetGenerationError" else ""
        raise InputError(
            f"{key}={source} is not a local file, and did not load as a hub dataset{pinned}: "
            f"{str(error).strip()}{cause}\n"
            "Name a file, or a dataset as owner/name[:subset][@split], such as openai/gsm8k:main@test."
        ) from None
    if split is None:
        split = default_split(loaded, key, source)
        loaded, source = loaded[split], f"{source}@{split}"
    # A cache that datasets 2 wrote is not named after a commit.
    commit = builder.hash if _COMMIT.fullmatch(builder.hash) else None
    # When it is streamed, its pictures' files are still on the hub.
    home = f"hf://datasets/{hub['name']}@" if streamed else None
    return replace(read_dataset(loaded, source, reading, home), revision=commit)


def _not_held_out(hub: re.Match[str], builder: Any, reading: Reading) -> str | None:
    """The slices to read, if data.eval has some of the rows that `hub` asks for."""
    named = (hub_dataset(each, Path.cwd()) for each in reading.held_out)
    if not (others := [each for each in named if each and _is_same_subset(each, hub, builder, reading)]):
        return None
    sizes = {name: split.num_examples for name, split in builder.info.splits.items()}
    splits = {name: [Part(Path(builder.cache_dir, name), name)] for name in sizes}

    def parts_of(named: re.Match[str], key: str) -> list[Part]:
        asked = named["split"] or default_split(splits, key, named[0])
        return sliced(splits, asked, lambda part: sizes[part.name])

    try:
        kept = parts = parts_of(hub, reading.key)
        held_out = {other[0]: parts_of(other, "data.eval") for other in others}
    except (ValueError, InputError):  # whoever reads that split reports it
        return None
    for name, its_parts in held_out.items():
        kept = leave_out(kept, its_parts, hub[0], name, reading)
    slices = (f"{part.name}[{part.start}:{min(part.stop, sizes[part.name])}]" for part in kept)
    return None if kept == parts else "+".join(slices)


def _is_same_subset(other: re.Match[str], hub: re.Match[str], builder: Any, reading: Reading) -> bool:
    if other["name"].lower() != hub["name"].lower():
        return False
    subset = other["subset"]
    if hub["subset"] and not subset:  # it may be the default
        subset = _builder(hub["name"], None, reading.revision).config.name
    return not subset or subset == builder.config.name


def _downloaded(builder: Any, name: str) -> list[tuple[Path, str]]:
    """The files that `download_and_prepare` will unpack, and find in the cache."""
    import datasets

    urls = [url for files in builder.config.data_files.values() for url in files]
    paths = datasets.DownloadManager(record_checksums=False).download(urls)
    return [(Path(path), f"{name}: {url.rpartition('/')[2]}") for path, url in zip(paths, urls, strict=True)]


def _builder_of(hub: re.Match[str], reading: Reading) -> Any:
    try:
        return _builder(hub["name"], hub["subset"], reading.revision)
    except ValueError:
        import datasets

        names = datasets.get_dataset_config_names(hub["name"], revision=reading.revision)
        if hub["subset"] in names or (hub["subset"] is None and len(names) < 2):
            raise
    split = f"@{hub['split']}" if hub["split"] else ""
    raise InputError(
        f"{reading.key}={hub[0]}: the dataset has the subsets {', '.join(names):.500}. Choose one, as in "
        f"{reading.key}={hub['name']}:{names[0]}{split}."
    )


def _builder(name: str, subset: str | None, revision: str | None) -> Any:
    """Its `hash` is the commit that it reads."""
    import datasets
    from datasets.packaged_modules.cache.cache import Cache
    from huggingface_hub import try_to_load_from_cache

    builder = datasets.load_dataset_builder(name, subset, revision=revision)
    if revision is None or not isinstance(builder, Cache):
        return builder
    # Without the hub, datasets takes its newest copy, whatever revision was asked for.
    if not _COMMIT.fullmatch(revision):
        card = try_to_load_from_cache(name, "README.md", revision=revision, repo_type="dataset")
        if not isinstance(card, str):
            raise ConnectionError("the hub can't be reached, and only it knows which commit that is.")
        revision = Path(card).parent.name
    if not Path(builder.cache_dir).with_name(revision).is_dir():
        raise ConnectionError("the hub can't be reached, and that commit is not in the cache.")
    return Cache(
        repo_id=name,
        dataset_name=builder.dataset_name,
        config_name=builder.config.name,
        version=str(builder.config.version),
        hash=revision,
    )

"""The sources and held-out sets that a config or a script names, and reading their rows."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from syncline.config.inputs import SOURCE_NAME, SourceConfig
from syncline.config.paths import dataset_folder, hub_dataset
from syncline.config.schema import Config
from syncline.data.forms.token_ids import PROMPT_COLUMNS
from syncline.data.rows import Rows, load_rows
from syncline.data.sources.files import COMPRESSIONS
from syncline.data.sources.reading import has_text_files
from syncline.data.table import DataSource, Reading, is_held_out
from syncline.errors import InputError
from syncline.rewards.scorer import RewardEntry, Scorer
from syncline.run.provenance import pins_of, stored_run_state

Dataset = Iterable[Mapping[str, Any]]
Datasets = Dataset | Mapping[str, Dataset | Mapping[str, Any]]  # one, or several by name
_ARGUMENTS = {"train": "dataset", "eval": "eval_dataset"}


def sources_of(config: Config, split: str, dataset: Datasets | None = None) -> list[DataSource]:
    """Those of `dataset` if one is given, and otherwise of data.train or data.eval."""
    data, key, argument = config.data, f"data.{split}", _ARGUMENTS[split]
    revision = data.eval_revision if split == "eval" else data.revision
    if isinstance(dataset, Mapping) and _is_by_name(dataset, split) and revision is None:
        return [_given(f'{argument}["{name}"]', name, each) for name, each in dataset.items()]
    if dataset is not None:
        return [DataSource(argument, argument, dataset, revision=revision)]
    if isinstance(written := getattr(data, split), str):
        return [DataSource(key, _default_name(written), written, revision=revision)]
    sources: dict[str, DataSource] = {}
    for index, entry in enumerate(written or ()):
        source = _listed(f"{key}.{index}", entry.name or _default_name(entry.path), entry.path, entry)
        if (first := sources.setdefault(source.name, source)) is not source:
            raise InputError(
                f'{first.key} and {source.key} are both called "{source.name}". Give one another name, '
                f"as in {source.key}.name=NAME."
            )
    return list(sources.values())


def _listed(key: str, name: str, origin: Any, entry: SourceConfig) -> DataSource:
    own = {field: value for field, value in entry if field not in ("path", "name")}
    return DataSource(key, name, origin, is_listed=True, **own)


def _is_by_name(given: Mapping[str, Any], split: str) -> bool:
    """And not columns, nor a dataset's splits, of which only one is to be learnt. Their reader refuses those."""
    lists = (each for each in given.values() if isinstance(each, list | tuple) and each)
    are_splits = split == "train" and "train" in given
    return bool(given) and not are_splits and all(isinstance(each[0], Mapping) for each in lists)


def _given(key: str, name: Any, given: Any) -> DataSource:
    """`given` is a dataset, or has it under "dataset" beside the keys of an entry of data.train."""
    if not isinstance(name, str) or not SOURCE_NAME.fullmatch(name):
        raise InputError(
            f"{key}: a name is up to 100 letters, digits, spaces, dots, hyphens and underscores."
        )
    own = dict(given) if isinstance(given, Mapping) and "dataset" in given else {"dataset": given}
    origin, rewards = own.pop("dataset"), own.pop("rewards", None)
    allowed = SourceConfig.model_fields.keys() - {"path", "name", *["weight"] * is_held_out(key)}
    if unknown := own.keys() - allowed:
        raise InputError(
            f'{key} has the key "{min(map(str, unknown))}". It takes dataset, {", ".join(sorted(allowed))}.'
        )
    try:
        source = _listed(key, name, origin, SourceConfig.model_validate({**own, "path": key}))
    except ValidationError as error:
        problem = error.errors()[0]
        raise InputError(f'{key}["{problem["loc"][0]}"]: {problem["msg"]}.') from None
    is_one = rewards is not None and not isinstance(rewards, list | tuple)
    return replace(source, rewards=[rewards] if is_one else rewards)


def _default_name(path: str) -> str:
    if named := hub_dataset(path, Path.cwd()) or dataset_folder(path, Path.cwd()):
        stem = Path(named["name"]).name
    else:
        file = Path(path)
        stem = (file.with_suffix("") if file.suffix.lower() in COMPRESSIONS else file).stem
        # Of a glob, what comes before the pattern, or else the folder.
        names = (re.split(r"[*?]", each)[0].rstrip("-_. ") for each in (stem, *file.parts[-2::-1]))
        stem = next(filter(None, names), "data")
    return "".join(each if SOURCE_NAME.fullmatch(each) else "_" for each in stem[:100]) or "data"


def gathered_rewards(
    shared: Sequence[RewardEntry], sources: Iterable[DataSource]
) -> tuple[list[RewardEntry], dict[str, list[int]]]:
    """The run's rewards, and by each source's key the positions of those that score it.

    An entry that several sources have alike is one reward, with one name.
    """
    entries, positions = list(shared), dict[str, list[int]]()
    for source in sources:
        own = positions[source.key] = list(range(len(shared))) if source.rewards is None else []
        for entry in source.rewards or ():
            alike = (at for at, other in enumerate(entries) if at not in own and _is_alike(other, entry))
            own.append(next(alike, len(entries)))
            if own[-1] == len(entries):
                entries.append(entry)
    return entries, positions


def _is_alike(one: RewardEntry, other: RewardEntry) -> bool:
    with suppress(ValueError, RuntimeError):  # of arrays or tensors among their args
        return bool(one == other)
    return False


def own_rewards(sources: Iterable[DataSource]) -> dict[str, Sequence[RewardEntry]]:
    """As `recall` takes code."""
    return {f"rewards of {each.key}": each.rewards for each in sources if each.rewards}


def all_rewards(config: Config) -> list[RewardEntry]:
    return gathered_rewards(config.rewards, sources_of(config, "train") + sources_of(config, "eval"))[0]


def read_sources(
    config: Config,
    split: str,
    scorer: Scorer | None,
    dataset: Datasets | None = None,
    *,
    eval_dataset: Datasets | None = None,
    first: int | None = None,
    state: Mapping[str, Any] | None = None,
    as_written: bool = False,
) -> list[Rows]:
    """The rows of each of the `sources_of` a split. With `first`, only so many of each.

    Training leaves out the files of data.eval, and any that `eval_dataset` names.
    """
    data, sources = config.data, sources_of(config, split, dataset)
    if not sources:
        raise InputError(f"data.{split} is not set. Name a file, such as data.{split}={split}.jsonl.")
    held_out = sources_of(config, "eval") + sources_of(config, "eval", eval_dataset)
    if data.encoding is not None and first is None:
        _require_text_files(
            data.encoding, sources + (held_out if split == "train" else sources_of(config, "train"))
        )
    state = stored_run_state(config) if state is None else state
    found = []
    for source in sources:
        origin = source.origin
        if isinstance(origin, Iterator) and "fingerprints" in state:
            origin = list(origin)  # to check a checkpoint of the first release, it is read twice
        rows = load_rows(
            origin,
            {**data.columns, **source.columns},
            source,
            chat=data.chat if source.chat is None else source.chat,
            revision=source.revision,
            encoding=data.encoding,
            held_out=() if split == "eval" else tuple(dict.fromkeys(_paths(held_out).values())),
            first=first,
            as_written=as_written,
            keeps_every_row=pins_of(state).first_release,
        )
        if scorer is not None and PROMPT_COLUMNS & rows.column_names:  # a missing prompt gets its own message
            scorer.check_columns(rows.column_names, source.key, is_listed=source.is_listed)
        if scorer is not None:
            rows.scored_by = {reward.name for reward in scorer.rewards_of(source.key)}
        found.append(rows)
    if split == "train" and first is None and not as_written:
        _require_matches(data.columns, found, held_out)
    return found


def _paths(sources: Iterable[DataSource]) -> dict[str, str]:
    return {
        each.key: os.fspath(each.origin) for each in sources if isinstance(each.origin, str | os.PathLike)
    }


def _require_text_files(encoding: str, sources: Iterable[DataSource]) -> None:
    if not any(
        has_text_files(path, Reading(key, encoding=encoding)) for key, path in _paths(sources).items()
    ):
        raise InputError(
            f"data.encoding={encoding} has no effect, as the data has no local JSON or CSV file. Remove it."
        )


def _require_matches(
    columns: Mapping[str, str], read: Sequence[Rows], held_out: Sequence[DataSource]
) -> None:
    """An entry of data.columns need not suit every source of a list, but it must suit one."""
    for new, old in columns.items():
        if takers := [rows for rows in read if new not in rows.source.columns]:
            if all(new in rows.unmatched for rows in takers):
                raise takers[0].unmatched[new]
        elif all(new in source.columns for source in held_out):
            raise InputError(
                f"data.columns.{new}={old} has no effect, as each source has its own. Remove it."
            )

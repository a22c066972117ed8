"""What a run depends on beside its config: the day it began, the hub's commits and the user's code.

Checkpoints record these, so that a resume sees the same world, or says how it differs.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime
from functools import reduce
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from syncline.checkpoint.folders import latest_run_state
from syncline.config.inputs import ModelConfig
from syncline.config.schema import Config
from syncline.data.rows import Rows
from syncline.rewards.loading import Reward
from syncline.run.code_digest import code_digest, source_file
from syncline.runtime.saved_state import Pins
from syncline.topology.topology import Topology

_REVISIONS = {"data.train": "data.revision", "data.eval": "data.eval_revision"}
_PLACE_IN_LIST = re.compile(r"(?<=^data\.train)\.\d+|(?<=^data\.eval)\.\d+")  # a pin holds if its entry moves


def stored_run_state(config: Config) -> dict[str, Any]:
    """That of the newest checkpoint in `output_dir`. Empty if the run has not begun."""
    return latest_run_state(Path(config.output_dir or "", "checkpoints"))


def pins_of(run_state: Mapping[str, Any]) -> Pins:
    """New ones if it has none. A damaged checkpoint is reported later."""
    try:
        return Pins.model_validate(run_state.get("pins"))
    except ValidationError:
        return Pins(started=datetime.now(), first_release="fingerprints" in run_state)


@dataclass
class Provenance:
    written: Config  # as the user gave it
    recorded: Pins
    code_digests: dict[str, list[str]]  # of the entries of `rewards`, `episodes.tools` and so on, by that key
    code_files: list[tuple[str, Path]]
    _asked: dict[str, str] = field(default_factory=dict)  # what its pin is called, by config key
    _found: dict[str, str] = field(default_factory=dict)  # the commit that was read, by config key

    def pinned_config(self) -> Config:
        """With each hub model and data set at the commit that has been read, or else at the recorded one."""
        config = self.written
        for key, source in _models(config).items():
            config = _with(config, f"{key}.revision", self._commit(key, source.path, source.revision))
        for key, path in config.data.paths.items():
            at = _REVISIONS.get(key, f"{key}.revision")
            revision: Any = reduce(_part, at.split("."), config)
            config = _with(config, at, self._commit(key, path, revision))
        return config

    def pinned_rewards(self, models: Sequence[Reward]) -> list[Reward]:
        commits = [self._commit(f"rewards.{m.name}", str(m.source), m.args.get("revision")) for m in models]
        return [
            replace(model, args={**model.args, "revision": commit}) if commit else model
            for model, commit in zip(models, commits, strict=True)
        ]

    def note_rows(self, *read: Rows) -> None:
        self._found |= {rows.key: rows.revision for rows in read if rows.revision}

    def note_models(self, topology: Topology) -> None:
        read: dict[str, Any] = {"model": topology.spec}
        read |= {f"{role.key}.model": role.spec for role in topology.companions.values()}
        read |= {f"rewards.{name}": classifier for name, classifier in topology.classifiers.items()}
        # The hub's cache names a model's folder after its commit.
        self._found |= {
            key: each.folder.name for key, each in read.items() if not Path(each.source.path).is_dir()
        }

    @property
    def pins(self) -> Pins:
        found = {key: commit for key, commit in self._found.items() if key in self._asked}
        commits = {self._asked[key]: commit for key, commit in found.items()}
        return self.recorded.model_copy(update={"commits": commits})

    def _commit(self, key: str, name: str | None, revision: str | None) -> str | None:
        self._asked[key] = asked = f"{_PLACE_IN_LIST.sub('', key)} {name}@{revision or 'main'}"
        return self._found.get(key) or self.recorded.commits.get(asked) or revision


def recall(config: Config, code: Mapping[str, Any], state: Mapping[str, Any]) -> Provenance:
    """`state` is the `stored_run_state`."""
    code = {key: each if isinstance(each, list | tuple) else [each] for key, each in code.items()}
    digests = {
        key: [code_digest(entry, runs_here=key in ("flow", "algorithm.loss")) for entry in entries]
        for key, entries in code.items()
    }
    files = [(key, source_file(entry)) for key, entries in code.items() for entry in entries]
    return Provenance(config, pins_of(state), digests, [(key, file) for key, file in files if file])


def _models(config: Config) -> dict[str, ModelConfig]:
    own = {f"roles.{name}.model": each.model for name, each in config.roles.companions.items() if each.model}
    return {"model": config.model, **own}


def _part(section: Any, name: str) -> Any:
    if isinstance(section, tuple):
        return section[int(name)]
    return section[name] if isinstance(section, dict) else getattr(section, name)


def _with(section: Any, key: str, value: Any) -> Any:
    """A copy with another value at a dotted key."""
    name, _, rest = key.partition(".")
    old = _part(section, name)
    new = _with(old, rest, value) if rest else value
    if new is old or new == old:
        return section
    if isinstance(section, tuple):
        return (*section[: int(name)], new, *section[int(name) + 1 :])
    return section | {name: new} if isinstance(section, dict) else section.model_copy(update={name: new})

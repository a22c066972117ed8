"""Any checkpoint or model folder, opened to be read box by box."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from syncline.checkpoint import dcp, flex, hf
from syncline.checkpoint.form import CARRIED
from syncline.checkpoint.manifest import MANIFEST, has_manifest, read_manifest
from syncline.checkpoint.remap import apply_rules, matches
from syncline.checkpoint.stored import PUBLISHED, Stored, is_moment, of_role, relative, role_of, role_prefix
from syncline.config.checkpoint import Keep, Rule
from syncline.config.secrets import redacted
from syncline.errors import InputError
from syncline.shards.box import Shard, ShardSpec
from syncline.shards.files import first_file, weight_files
from syncline.shards.planner import Move, PlanError, plan


@dataclass(frozen=True)
class Source:
    path: Path
    format: str
    tensors: Mapping[str, Stored]
    run_state: dict[str, Any] | None = None
    kept: Sequence[str] = ()  # the patterns of `keep` rules
    role: str = "policy"  # whose tensors these are, if they were picked out

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: stored.shape for name, stored in self.tensors.items()}

    @property
    def roles(self) -> list[str]:
        """The models that it holds tensors of, the policy first."""
        return sorted(set(map(role_of, self.tensors)), key=lambda role: (role != "policy", role))

    def of_role(self, role: str) -> "Source":
        """One model's tensors and `keep` rules, under the names that the model has for them."""
        prefix = role_prefix(role)
        kept = [pattern.removeprefix(prefix) for pattern in self.kept if role_of(pattern) == role]
        return replace(self, tensors=of_role(self.tensors, role), kept=kept, role=role)

    def keeps(self, name: str) -> bool:
        """Whether a remap rule leaves this tensor at the value that it has before loading."""
        return any(matches(pattern, name) for pattern in self.kept)

    def require(
        self, expected: Mapping[str, tuple[int, ...]], ignore: Callable[[str], bool] = lambda name: False
    ) -> None:
        """Refuse a source whose tensors are not `expected`, listing every difference.

        An extra tensor is let pass if `ignore` says so, and so are moments if none is expected.
        """
        shapes = self.shapes
        with_moments = any(map(is_moment, expected))
        faults = [
            f"missing: {name} {list(shape)}"
            for name, shape in expected.items()
            if name not in shapes and not self.keeps(name)
        ]
        faults += [
            f"extra: {name} {list(shape)}"
            for name, shape in shapes.items()
            if name not in expected and (with_moments or not is_moment(name)) and not ignore(name)
        ]
        faults += [
            f"wrong shape: {name} is {list(shapes[name])}, and the model needs {list(shape)}"
            for name, shape in expected.items()
            if name in shapes and shapes[name] != tuple(shape)
        ]
        faults += [
            f"keep: {pattern} matches no tensor of the model"
            for pattern in self.kept
            if not any(matches(pattern, name) for name in expected)
        ]
        if faults:
            model = "the model"
            if self.role != "policy":
                model = f"the {self.role} (its tensors are {role_prefix(self.role)}*)"
            raise InputError(
                f"{self.path} doesn't fit {model}:\n  " + "\n  ".join(faults) + "\n"
                "If it is the right folder, load it with checkpoint.load_from and checkpoint.remap rules."
            )

    def read_into(self, targets: Sequence[Shard]) -> None:
        """Fill `targets`, whatever their dtype, device and strides, reading only the rows that they need."""
        targets = [shard for shard in targets if not self.keeps(shard.spec.name)]
        names = [name for name in dict.fromkeys(shard.spec.name for shard in targets) if name in self.tensors]
        pieces = [piece for name in names for piece in self.tensors[name].pieces]
        specs = [
            ShardSpec(name, self.tensors[name].shape, piece.box)
            for name in names
            for piece in self.tensors[name].pieces
        ]
        try:
            moves = plan([specs], [[shard.spec for shard in targets]])
        except PlanError as error:
            raise InputError(f"{self.path}: {error}") from error

        @torch.inference_mode()  # targets may be parameters, or tensors made in inference mode
        def read(move: Move) -> None:
            piece = pieces[move.source.shard]
            piece.read(relative(move.box, piece.box), targets[move.target.shard].view(move.box))

        threads = min(torch.get_num_threads(), 4)
        if threads == 1 or not all(shard.tensor.is_cpu for shard in targets):  # a stream is a thread's own
            for move in moves:
                read(move)
            return
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(read, moves))


def open_source(path: str | Path, format: str = "auto", remap: Sequence[Rule] = ()) -> Source:
    """Read a folder's headers, and no tensor."""
    folder = Path(path)
    if not folder.is_dir():
        raise InputError(f"{folder}: no such folder.")
    format, tensors, run_state = _read_headers(folder, format)
    if run_state and "config" in run_state:  # the first release stored credentials
        run_state = run_state | {"config": redacted(run_state["config"])}
    kept = [rule.keep for rule in remap if isinstance(rule, Keep)]
    return Source(folder, format, apply_rules(remap, tensors), run_state, kept)


def _read_headers(folder: Path, format: str) -> tuple[str, dict[str, Stored], dict[str, Any] | None]:
    found = detect_format(folder) if format == "auto" else format
    if found == "dcp":
        return "dcp", *dcp.read_tensors(folder)
    if found == "flex":
        manifest = read_manifest(folder)
        if manifest.tensors:
            return "flex", flex.read_tensors(folder, manifest), manifest.run_state
        if format == "flex":
            raise InputError(f"{folder} was saved in the hf format only. Load it as hf, or as auto.")
    return "hf", hf.read_tensors(folder), None


def detect_format(folder: Path) -> str:
    """Any trace of a format counts, so that its reader gets to name the file that is missing."""
    if has_manifest(folder) or any(folder.glob(flex.PART_PATTERN)):
        return "flex"
    if first_file(folder, weight_files(folder)):
        return "hf"
    if (folder / dcp.INDEX).exists() or any(folder.glob("*.distcp")):
        return "dcp"
    if steps := sorted([*folder.glob("step-*"), *folder.glob("checkpoints/step-*")]):
        raise InputError(f"{folder} holds checkpoints, and is not one itself. Name one, such as {steps[-1]}.")
    return "flex" if (folder / MANIFEST).exists() else "hf"


def policy_weights(source: Source) -> dict[str, Stored]:
    """What the hf format holds."""
    return {name: each for name, each in source.of_role("policy").tensors.items() if not is_moment(name)}


def carried_in(source: Source) -> dict[str, Stored]:
    """Those of the models that it holds. An hf folder has them among its weights."""
    if source.format == "hf":
        return {}
    if has_manifest(source.path) and CARRIED in (manifest := read_manifest(source.path)).files:
        flex.verify(source.path, manifest, [CARRIED])
    found = hf.read_tensors(source.path, [CARRIED]) if (source.path / CARRIED).exists() else {}
    if source.role != "policy":
        return of_role(found, "policy" if source.role == PUBLISHED else source.role)
    roles = source.roles
    return {name: each for name, each in found.items() if role_of(name) in roles}

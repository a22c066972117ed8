"""Picks a layout that fits a number of GPUs, as overrides of a config."""

import math
from collections.abc import Iterator, Mapping
from functools import reduce
from itertools import groupby, product
from operator import itemgetter
from typing import Any, NamedTuple

from syncline.config.load import load_config
from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.models.sizes import expert_count
from syncline.topology.fit import Verdict, judge
from syncline.topology.footprint import footprint
from syncline.topology.resolve import Models, resolve_topology
from syncline.topology.topology import Hardware, Topology
from syncline.topology.workload import find_workload

Keys = dict[str, Any]

HOST_GPUS = 8  # tp talks too much to span hosts
# A rule of thumb for the time that each doubling of an axis adds.
_SLOWDOWNS = {"trainer.cp": 0.06, "trainer.tp": 0.1, "trainer.pp": 0.25}
_SAMPLER_SHARE = 0.3  # of a GPU, for its weights where the trainer is there too; twice that where it isn't
# Settings that may keep a layout from fitting, with the values that leave them to the run.
_LEFT_TO_THE_RUN = {
    "trainer.sharding.stage": "auto",
    "trainer.sharding.group_size": "auto",
    "trainer.activation_checkpointing": "auto",
    "trainer.micro_batch_tokens": "auto",
    "trainer.pipeline": {},
    "rollout.kv_cache_mb": "auto",
}


class Choice(NamedTuple):
    overrides: list[str]
    fits: bool  # if not, this layout comes nearest


def pick_layout(config: Config, models: Models, hardware: Hardware, gpus: int) -> Choice:
    """The layout that changes the fewest of the keys that are set, then uses the most GPUs, then should be quickest.
    The overrides leave the update as it is."""
    return _Search(config, models, hardware, gpus).best()


class _Trial(NamedTuple):
    keys: Keys
    topology: Topology
    verdict: Verdict


class _Search:
    def __init__(self, config: Config, models: Models, hardware: Hardware, gpus: int) -> None:
        self._config, self._models, self._hardware, self._gpus = config, models, hardware, gpus
        self._spec = models.specs["policy"]
        self._given = dict(_leaves(config.model_dump(exclude_unset=True, include={"trainer", "rollout"})))
        self._given = {key: value for key, value in self._given.items() if value != "auto"}
        self._trials: dict[str, _Trial | None] = {}
        self._loose: Keys = {
            key: value
            for key, value in _LEFT_TO_THE_RUN.items()
            if any(each == key or each.startswith(f"{key}.") for each in self._given)
        }
        others: dict[str, Any] = config.roles.companions
        self._too_large: Keys = {}
        for name, section in (*others.items(), ("reward_model", config.roles.reward_model)):
            if section is not None and section.trainer is not None:
                keys = self._too_large if section.trainer.ranks > gpus else self._loose
                keys[f"roles.{name}.trainer"] = None

    def best(self) -> Choice:
        loosenings = [{}, *({key: value} for key, value in self._loose.items()), self._loose]
        candidates = [
            ((self._changed(layout) + len(loose), -used), time, layout | self._too_large, loose)
            for used, time, layout in self._layouts()
            for loose in loosenings
        ]
        for _, equals in groupby(sorted(candidates, key=itemgetter(0, 1)), itemgetter(0)):
            tight = None
            for *_, layout, loose in equals:
                # One verdict with everything left to the run rules out all of a layout's candidates.
                if self._fitting(layout | self._loose) and (found := self._fitting(layout | loose)):
                    if found.verdict.is_roomy:
                        return self._choice(found)
                    tight = tight or found
            if tight:
                return self._choice(tight)
        nearest = min(filter(None, self._trials.values()), key=lambda each: each.verdict.needed, default=None)
        return self._choice(nearest) if nearest else Choice([], False)

    def _choice(self, trial: _Trial) -> Choice:
        """With the stage that the run would pick, and without what the config says already."""
        keys = trial.keys | {"trainer.sharding.stage": trial.topology.roles["policy"].trainer.sharding.stage}
        new = {
            key: value for key, value in keys.items() if value != reduce(_child, key.split("."), self._config)
        }
        return Choice(_overrides({"device": "cuda"} | new), trial.verdict.fits)

    def _changed(self, keys: Keys) -> int:
        return sum(self._given.get(key, value) != value for key, value in keys.items())

    def _fitting(self, keys: Keys) -> _Trial | None:
        if (name := repr(keys)) not in self._trials:
            self._trials[name] = self._try(keys)
        return trial if (trial := self._trials[name]) and trial.verdict.fits else None

    def _try(self, keys: Keys) -> _Trial | None:
        try:
            topology = resolve_topology(
                load_config(self._config, _overrides(keys)), self._models, self._hardware
            )
        except InputError:  # the model, or another setting, can't take this layout
            return None
        return _Trial(keys, topology, judge(topology)) if topology.devices <= self._gpus else None

    def _layouts(self) -> Iterator[tuple[int, float, Keys]]:
        """Each with the GPUs that it uses, and a guess at its time."""
        config = self._config
        if not config.algorithm.is_online or config.rollout.vllm.urls:
            yield from self._trainers(self._gpus)
            return
        is_apart = config.driver.mode != "colocated"
        for order, (tp, pp) in enumerate(self._samplers(is_apart)):
            keys, size = {"rollout.tp": tp, "rollout.pp": pp}, tp * pp
            replicas = (
                {max(1, self._gpus // share // size) for share in (2, 4, self._gpus)} if is_apart else {0}
            )
            for dp in replicas | {self._given.get("rollout.dp", min(replicas))}:
                taken = dp * size * is_apart
                for used, time, layout in self._trainers(self._gpus - taken):
                    # Sampling takes about as long as training, so apart the two get equally many.
                    time *= (1 + order) * (1 + used / taken if is_apart else 1)
                    yield used + taken, time, layout | keys | {"rollout.dp": dp or "auto"}

    def _samplers(self, is_apart: bool) -> list[tuple[int, int]]:
        """tp and pp: the least that leaves the weights a modest share of a GPU, two larger, and the config's own."""
        if self._spec.general:
            return [(1, 1)]
        assert self._hardware.gpu_bytes is not None
        room = _SAMPLER_SHARE * (1 + is_apart) * self._hardware.gpu_bytes
        least = 2 * footprint(self._spec).parameters / room
        heads = self._spec.config.num_attention_heads
        sizes = [(tp, 1) for tp in (1, 2, 4, HOST_GPUS) if heads % tp == 0]
        if self._config.rollout.engine == "vllm":  # it splits KV heads evenly, or copies them evenly
            kv_heads = getattr(self._spec.config, "num_key_value_heads", heads)
            sizes = [(tp, 1) for tp, _ in sizes if max(tp, kv_heads) % min(tp, kv_heads) == 0]
        sizes += [(sizes[-1][0], pp) for pp in (2, 4, 8, 16)]
        sizes = [(tp, pp) for tp, pp in sizes if tp * pp <= self._gpus - is_apart] or [(1, 1)]
        sizes = [(tp, pp) for tp, pp in sizes if tp * pp >= least][:3] or sizes[-1:]
        own = (self._given.get("rollout.tp", sizes[0][0]), self._given.get("rollout.pp", sizes[0][1]))
        return list(dict.fromkeys([own, *sizes]))

    def _trainers(self, gpus: int) -> Iterator[tuple[int, float, Keys]]:
        if gpus < 1:
            return
        samples = find_workload(self._config, self._spec.context_length).step_bundles
        experts = 0 if self._spec.general else expert_count(self._spec.config)
        sizes = [1] if self._spec.general else [n for n in range(1, gpus + 1) if gpus % n == 0]
        axes = [
            {*(n for n in sizes if n <= most), self._given.get(key, 1)}
            for key, most in zip(_SLOWDOWNS, (64, HOST_GPUS, 16), strict=True)
        ]
        for cp, tp, pp in product(*map(sorted, axes)):
            split = dict(zip(_SLOWDOWNS, (cp, tp, pp), strict=True))
            most = gpus // (cp * tp * pp)
            if gpus % (cp * tp * pp) and not any(key in self._given for key in split):
                continue
            for dp in sorted({most, min(most, self._given.get("trainer.dp", most))} - {0}):
                time = math.ceil(samples / dp) / (cp * tp * pp)
                time *= math.prod(1 + _SLOWDOWNS[key] * math.log2(size) for key, size in split.items())
                # Experts that stay on their ranks needn't be gathered. First within a host, then over all.
                spreads = [math.gcd(dp * cp, experts or 1, most) for most in (max(1, HOST_GPUS // tp), 0)]
                for order, ep in enumerate(
                    dict.fromkeys([*spreads, self._given.get("trainer.ep", spreads[0])])
                ):
                    keys = {"trainer.dp": dp, **split, "trainer.ep": ep}
                    yield dp * cp * tp * pp, time * (1 + order / 10), keys


def _leaves(values: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        yield from _leaves(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def _child(section: Any, name: str) -> Any:
    return section[name] if isinstance(section, dict) else getattr(section, name)


def _overrides(keys: Keys) -> list[str]:
    return [f"{key}={'null' if value is None else value}" for key, value in keys.items()]

"""What one rank holds: its part of each role that is placed on its device."""

from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from functools import partial
from pathlib import Path

import torch

from syncline.checkpoint.hf import write_weights
from syncline.checkpoint.source import Source
from syncline.checkpoint.stored import PUBLISHED, is_moment, role_prefix
from syncline.checkpoint.writer import SaveJob, ShardWriter
from syncline.cluster.group import Rank
from syncline.errors import InputError
from syncline.models.classifier import TransformersClassifier
from syncline.models.decoder import Decoder
from syncline.models.lora import adapters_off
from syncline.parallel.allocator import keep_freed_memory
from syncline.parallel.bridge import Bridge, MeetingPoint
from syncline.parallel.mesh import make_mesh
from syncline.rollout.engine import MB, Engine
from syncline.samples import Completion
from syncline.sampling import Request
from syncline.shards.box import Shard, ShardSpec
from syncline.sync.weights import SyncReport, WeightSync
from syncline.topology.topology import Setup
from syncline.trainer.trainer import Result, Trainer
from syncline.trainer.work import Job


class Worker:
    """Every rank of the group must make the same calls. A rank without a role does nothing for it."""

    def __init__(self, setup: Setup, rank: Rank, *, trains: bool = True, samples: bool = True) -> None:
        self.setup, self.rank = setup, rank
        if rank.device.type == "cpu":
            keep_freed_memory()
        samples = samples and setup.samples
        self.trainers = self._make_trainers() if trains else {}
        self.engine = self._make_engine() if samples else None
        self._sampler_shards = self.engine.decoder.shards() if self.engine else []
        self._classifiers: dict[str, TransformersClassifier] = {}
        self._writer = ShardWriter()
        self._published: list[Shard] = []  # on the CPU: this rank's part of what the sampler was last given
        self._bridge: Bridge | None = None
        self._syncs = self._make_syncs() if setup.trainer is not None and trains and samples else []

    def connect(self, meeting: MeetingPoint, first_index: int, size: int) -> None:
        """Joins the bridge between a trainer's and a sampler's groups. Every rank of both must call this."""
        if self._bridge is not None:
            self._bridge.close()
        self._bridge = Bridge(meeting, first_index + self.rank.index, size, self.rank.device)
        self._syncs = self._make_syncs()

    def _make_syncs(self) -> list[Callable[[], SyncReport]]:
        """A sampler's first sync and, if they differ, its later ones, which leave out what is frozen."""
        sides = [(self._policy_shards(), self._sampler_shards)]
        if self.setup.spec.lora is not None:
            sides.append((self._trained(self._policy_shards()), self._trained(self._sampler_shards)))
        return [partial(self._plan_sync(*side).run, *side) for side in sides]

    def _plan_sync(self, sources: Sequence[Shard], targets: Sequence[Shard]) -> WeightSync:
        config = self.setup.config.sync
        return WeightSync(
            sources,
            targets,
            dtype=self.setup.sampler_dtype,
            device=self.rank.device,
            bucket_bytes=max(1, int(config.bucket_mb * MB)),
            validate=config.validate_,
            bridge=self._bridge,
        )

    def _make_trainers(self) -> dict[str, Trainer]:
        setup = self.setup
        layouts = dict.fromkeys(role.layout for role in setup.roles.values())
        meshes = {layout: make_mesh(layout, self.rank.index) for layout in layouts}
        return {
            name: Trainer(
                role.spec,
                mesh,
                role.trainer,
                role.optimizer,
                self.rank.device,
                setup.dtype,
                setup.token_budget(role),
            )
            for name, role in setup.roles.items()
            if (mesh := meshes[role.layout]) is not None
        }

    def _make_engine(self) -> Engine | None:
        setup = self.setup
        mesh = make_mesh(setup.sampler, self.rank.index)
        if mesh is None:
            return None
        if setup.shares_weights:
            decoder = self.trainers["policy"].decoder
        else:
            decoder = Decoder(setup.spec, mesh, setup.sampler_dtype)
            decoder.allocate(self.rank.device, setup.sampler_dtype)
        cap_mb = setup.config.rollout.kv_cache_mb
        tokenizer = setup.spec.load_tokenizer
        return Engine(
            decoder, self.rank.device, tokenizer, setup.end_token_ids, None if cap_mb == "auto" else cap_mb
        )

    def _policy_shards(self) -> list[Shard]:
        policy = self.trainers.get("policy")
        return policy.owned(policy.weights) if policy else []

    def _trained(self, shards: Sequence[Shard]) -> list[Shard]:
        return [shard for shard in shards if self.setup.spec.trains(shard.spec.name)]

    def load(self, role: str, source: Source) -> None:
        """With no trainer in the run, the policy's weights go straight to the sampler."""
        if self.setup.trainer is None and role == "policy":
            source.read_into(self._sampler_shards)
        elif role in self.trainers:
            source.read_into(self.trainers[role].weights)

    def load_classifier(self, name: str) -> None:
        setup = self.setup
        if self.rank.index < setup.stock_replicas:
            self._classifiers[name] = TransformersClassifier(
                setup.classifiers[name], self.rank.device, setup.dtype
            )

    def classify(self, name: str, groups: Sequence[Sequence[list[int]]]) -> list[list[float]]:
        return [self._classifiers[name].scores(sequences) for sequences in groups]

    def load_optimizer(self, role: str, source: Source, steps: int) -> None:
        if role in self.trainers and (optimizer := self.trainers[role].optimizer):
            source.read_into([shard for shards in optimizer.moments.values() for shard in shards])
            optimizer.steps = steps

    def role_steps(self) -> dict[str, int]:
        """The optimizer steps of each trained model but the policy. Rank 0 has a part of them all."""
        return {
            role: trainer.optimizer.steps
            for role, trainer in self.trainers.items()
            if trainer.optimizer and role != "policy"
        }

    def poll(
        self, new: Mapping[Hashable, Request], cancelled: Set[Hashable], paused: Set[Hashable], passes: int
    ) -> dict[Hashable, Completion] | InputError:
        """`Engine.poll`. Only the first rank of each replica gives its result."""
        if self.engine is None:
            return {}
        result = self.engine.poll(new, cancelled, paused, passes)
        return result if self.engine.decoder.mesh.model.index == 0 else {}

    def logprobs(self, role: str, job: Job) -> Result:
        if role not in self.setup.roles and (policy := self.trainers.get("policy")):
            if self.setup.spec.lora is None:
                raise InputError("The run holds no reference. Set `roles: {reference: {}}`.")
            with adapters_off(policy.decoder):
                return policy.logprobs(job)
        return self.trainers[role].logprobs(job) if role in self.trainers else Result()

    def step(self, role: str, job: Job, rate: float) -> Result:
        return self.trainers[role].step(job, rate) if role in self.trainers else Result()

    def gradients(self, role: str, job: Job) -> list[Shard]:
        """On the CPU, where those of ranks in other processes arrive too."""
        shards = self.trainers[role].gradients(job) if role in self.trainers else []
        return [Shard(shard.spec, shard.tensor.cpu()) for shard in shards]

    def publish(self, version: int) -> int:
        """Gives the sampler the policy's weights. Returns the bytes that came from other ranks."""
        report = self._syncs[0]()
        del self._syncs[:-1]
        if self.engine is not None:
            self.engine.set_version(version)
        return report.bytes_received

    @torch.no_grad()
    def keep_published(self) -> None:
        if not self._published:
            self._published = self.copy_trained()
            return
        for kept, live in zip(self._published, self._trained(self._policy_shards()), strict=True):
            kept.tensor.copy_(live.tensor)

    def load_published(self, source: Source) -> None:
        self.keep_published()
        source.read_into(self._published)

    @torch.no_grad()
    def swap_published(self) -> None:
        """Exchanges the kept weights with the policy's, so that a sync sends those. A second call undoes it."""
        for kept, live in zip(self._published, self._trained(self._policy_shards()), strict=True):
            newer = live.tensor.to("cpu", copy=True)
            live.tensor.copy_(kept.tensor)
            kept.tensor.copy_(newer)

    def state_shards(self, with_published: bool = False) -> list[Shard]:
        """This rank's part of what a checkpoint holds."""
        parts = [
            (role, trainer.owned(shards))
            for role, trainer in self.trainers.items()
            if trainer.optimizer
            for shards in (trainer.trained, *trainer.optimizer.moments.values())
        ]
        return [
            Shard(shard.spec._replace(name=role_prefix(role) + shard.spec.name), shard.tensor)
            for role, shards in [*parts, (PUBLISHED, self._published if with_published else [])]
            for shard in shards
        ]

    @torch.no_grad()
    def diverged(self) -> list[str]:
        """The names of this rank's weights and moments that aren't finite, and of weights whose squares aren't."""
        names = []
        for shard in (shard for shard in self.state_shards() if shard.tensor.numel()):
            extremes = torch.stack(shard.tensor.aminmax())
            if not (extremes if is_moment(shard.spec.name) else extremes.square()).isfinite().all():
                names.append(shard.spec.name)
        return names

    def prepare_save(self, with_published: bool = False) -> list[ShardSpec]:
        return self._writer.prepare(self.state_shards(with_published))

    def save(self, job: SaveJob, is_last: bool = False) -> None:
        self._writer.save(job, self.state_shards(with_published=True), is_last)

    def copy_trained(self) -> list[Shard]:
        return [
            Shard(s.spec, s.tensor.detach().to("cpu", copy=True))
            for s in self._trained(self._policy_shards())
        ]

    def export(self, folder: Path) -> None:
        write_weights(folder, self._policy_shards(), self.setup.export_dtype, self.rank.device)

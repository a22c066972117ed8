"""What one rank holds: its part of each role that is placed on its device."""

import pickle
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch

from syncline.checkpoint.hf_writing import write_weights
from syncline.checkpoint.source import Source, open_source
from syncline.checkpoint.stored import PUBLISHED, is_moment, role_prefix
from syncline.checkpoint.tensorfile import PIECE_NUMEL
from syncline.checkpoint.writer import SaveJob, ShardWriter
from syncline.cluster.group import Rank
from syncline.errors import InputError, RunError, SynclineError
from syncline.models.general.decoder import GeneralDecoder
from syncline.models.layers.head import Teacher
from syncline.models.layers.lora import adapters_off
from syncline.models.paths import buffer_dtypes, make_decoder
from syncline.models.whole_classifier import TransformersClassifier
from syncline.parallel.allocator import keep_freed_memory
from syncline.parallel.bridge import Bridge, MeetingPoint
from syncline.parallel.device import free_cached_memory
from syncline.parallel.mesh import make_mesh
from syncline.pretrained.tower import Towers
from syncline.rollout.base import MB, BaseEngine
from syncline.rollout.engine import Engine
from syncline.rollout.general import GeneralEngine
from syncline.runtime.merging import Merger
from syncline.runtime.out_of_memory import out_of_memory, phase
from syncline.runtime.replica import News, Sampled, Update, decode
from syncline.shards.assembly import Assembly
from syncline.shards.box import Shard, ShardSpec
from syncline.shards.planner import cut
from syncline.sync.weights import WeightSync
from syncline.topology.topology import TEACHER, SamplerRole, Topology
from syncline.trainer.teaching import Teaching
from syncline.trainer.trainer import Result, StepReport, Trainer
from syncline.trainer.work import Job


class Worker:
    """Every rank of the group must make the same calls. A rank without a role does nothing for it."""

    def __init__(self, topology: Topology, rank: Rank, *, trains: bool = True, samples: bool = True) -> None:
        self.topology, self.rank = topology, rank
        if rank.device.type == "cpu":
            keep_freed_memory()
        with out_of_memory(topology, "while making room for the weights and the optimizer", "weights"):
            self.trainers = self._make_trainers() if trains else {}
        with out_of_memory(topology, "while making room for the sampler's weights", "sampler"):
            self.engine = self._make_engine(topology.sampler) if samples and topology.sampler else None
        towers = Towers(rank.device)
        with out_of_memory(topology, "while making room for the vision tower", "weights"):
            for decoder in (each.decoder for each in (*self.trainers.values(), self.engine) if each):
                if decoder.sight:
                    decoder.sight.tower = towers.lender(decoder.spec, decoder.dtype)
        self._sampler_shards = (
            [*self.engine.decoder.shards(), *self.engine.decoder.buffer_shards()] if self.engine else []
        )
        self._classifiers: dict[str, TransformersClassifier] = {}
        self._job = Job([])  # for the next `forward_backward`
        self._teachers: list[Teacher] = []  # for the next pass
        self._writer = ShardWriter()
        self._published: list[Shard] = []  # on the CPU: this rank's part of what the sampler was last given
        self._bridge: Bridge | None = None
        holds_both = trains and samples and topology.sampler and "policy" in topology.roles
        self._syncs = self._make_syncs() if holds_both else []

    @phase("while preparing the weight sync", "sync")
    def connect(self, meeting: MeetingPoint, first_index: int, size: int) -> None:
        """Joins the bridge between a trainer's and a sampler's groups. Every rank of both must call this."""
        if self._bridge is not None:
            self._bridge.close()
        self._bridge = Bridge(meeting, first_index + self.rank.index, size, self.rank.device)
        self._syncs = self._make_syncs()

    def _make_syncs(self) -> list[list[Callable[[], int]]]:
        """A sampler's first sync and its later ones, which leave out what is frozen. Each has a part for a dtype."""
        sampler, buffers = self.topology.sampler, self._buffer_dtypes
        assert sampler is not None

        def plan(dtype: torch.dtype, takes: Callable[[str], bool]) -> Callable[[], int]:
            sources, targets = (
                [shard for shard in side if takes(shard.spec.name)]
                for side in (self._policy_shards(), self._sampler_shards)
            )
            sync = WeightSync(
                sources,
                targets,
                dtype=dtype,
                device=self.rank.device,
                bucket_bytes=max(1, int(sampler.sync.bucket_mb * MB)),
                validate=sampler.sync.validate_,
                bridge=self._bridge,
            )
            return partial(sync.run, sources, targets)

        first = [plan(sampler.dtype, lambda name: name not in buffers)]
        later = [plan(sampler.dtype, self.topology.spec.trains)] if self.topology.spec.lora else first[:1]
        for dtype in dict.fromkeys(buffers.values()):
            first.append(plan(dtype, {name for name in buffers if buffers[name] == dtype}.__contains__))
        return [first, later]

    @cached_property
    def _buffer_dtypes(self) -> dict[str, torch.dtype]:
        return buffer_dtypes(self.topology.spec)

    def _make_trainers(self) -> dict[str, Trainer]:
        roles, device = self.topology.roles, self.rank.device
        layouts = dict.fromkeys(role.layout for role in roles.values())
        meshes = {layout: make_mesh(layout, self.rank.index) for layout in layouts}
        return {
            name: Trainer(
                r.spec,
                mesh,
                r.trainer,
                r.optimizer,
                device,
                r.dtype,
                r.router_aux_loss_coef,
                r.kept_tokens,
                self.topology.base_dtype(name),
            )
            for name, r in roles.items()
            if (mesh := meshes[r.layout]) is not None
        }

    def _make_engine(self, sampler: SamplerRole) -> BaseEngine[Any] | None:
        mesh, device = make_mesh(sampler.layout, self.rank.index), self.rank.device
        if mesh is None:
            return None
        if sampler.shares_weights:
            decoder = self.trainers["policy"].decoder
        else:
            decoder = make_decoder(sampler.spec, mesh, sampler.dtype)
            decoder.allocate(device, sampler.dtype)
        kind: Any = (
            GeneralEngine if sampler.spec.general else partial(Engine, notes_experts=sampler.replays.routing)
        )
        return kind(decoder, device, sampler.spec.load_tokenizer, sampler.end_token_ids, sampler.kv_cache_mb)

    def _policy_shards(self) -> list[Shard]:
        policy = self.trainers.get("policy")
        return policy.owned(policy.weights) if policy else []

    def _trained(self, shards: Sequence[Shard]) -> list[Shard]:
        trains = self.topology.spec.trains
        return [
            each for each in shards if trains(each.spec.name) and each.spec.name not in self._buffer_dtypes
        ]

    @phase("while loading the weights", "weights", of_role=True)
    def load(self, role: str, source: Source) -> None:
        """If the policy has no trainer, its weights go straight to the sampler."""
        if role not in self.topology.roles:
            source.read_into(self._sampler_shards)
        elif role in self.trainers:
            source.read_into(self.trainers[role].weights)

    @phase("while loading the weights", "weights", of_role=True)
    def examine(self, role: str) -> InputError | None:
        if role not in self.trainers:
            return None
        refusal, decoder = self.trainers[role].examine(), self.trainers[role].decoder
        if (
            self.topology.roles[role].key == TEACHER
            and isinstance(decoder, GeneralDecoder)
            and not decoder.head
        ):
            return refusal or InputError(
                f"{TEACHER}.model: the logits of {decoder.spec.source.path} don't come from one linear layer, so "
                "its hidden states can't stand for them. Use another teacher, or train on its texts with sft."
            )
        return refusal

    @phase("while loading a reward model", "weights")
    def load_classifier(self, name: str) -> None:
        topology = self.topology
        if self.rank.index < topology.whole_replicas:
            self._classifiers[name] = TransformersClassifier(
                topology.classifiers[name], self.rank.device, topology.dtype
            )

    @phase("in a reward model's forward pass", "weights")
    def classify(self, name: str, groups: Sequence[Sequence[list[int]]]) -> list[list[float]]:
        return [self._classifiers[name].scores(sequences) for sequences in groups]

    @phase("while loading the optimizer", "weights", of_role=True)
    def load_optimizer(self, role: str, source: Source, steps: int) -> None:
        if role in self.trainers and (optimizer := self.trainers[role].optimizer):
            source.read_into([shard for shards in optimizer.moments.values() for shard in shards])
            optimizer.steps = steps

    @phase("while sampling", "cache")
    def poll(self, news: News, passes: int) -> Sampled:
        """`Engine.poll`. Only the first rank of each replica gives its result."""
        result = news.tell(self.engine, passes) if self.engine else {}
        return result if self._speaks_for_replica else {}

    def decode(self, is_wanted: Callable[[], bool], news: News) -> Iterator[Update]:
        """A stream, which samples for as long as nothing else is asked of the replica."""
        with out_of_memory(self.topology, "while sampling", "cache"):
            for sampled in decode(self.engine, is_wanted, news) if self.engine else ():
                if self._speaks_for_replica:
                    yield Update(self.rank.index, news.number, sampled)

    @property
    def _speaks_for_replica(self) -> bool:
        return self.engine is not None and self.engine.decoder.mesh.model.index == 0

    @phase("in a forward-only pass", "forward", of_role=True)
    def forward(self, role: str, job: Job) -> Result:
        if role not in self.topology.roles and (policy := self.trainers.get("policy")):  # LoRA's reference
            with adapters_off(policy.decoder):
                return policy.forward(job)
        return self.trainers[role].forward(self._taught(job)) if role in self.trainers else Result()

    @phase("in a forward-only pass", "forward", of_role=True)
    def teach(self, role: str, job: Job, student_job: Job, share: float) -> None:
        """Runs the teacher. The policy's next pass, which must be of `student_job`'s batches, has the divergence."""
        self._teachers = self._teaching.teachers(job, student_job, share)

    @cached_property
    def _teaching(self) -> Teaching:
        teacher, student = map(self.trainers.get, ("teacher", "policy"))
        return Teaching(teacher, student, self.rank.device, self.topology.dtype)

    def _taught(self, job: Job) -> Job:
        teachers, self._teachers = self._teachers, []
        return replace(job, teachers=teachers)

    def receive(self, job: Job | bytes) -> str | None:
        """Takes the job of the next `forward_backward`, or says why it can't."""
        try:
            self._job = pickle.loads(job) if isinstance(job, bytes) else job
        except Exception as error:
            return f"{type(error).__name__}: {error}"
        return None

    @phase("in a training step", "step", of_role=True)
    def forward_backward(self, role: str) -> Result:
        job, self._job = self._taught(self._job), Job([])
        result = self.trainers[role].forward_backward(job) if role in self.trainers else Result()
        return Result(error=loss_error(self.rank.index, result.error)) if result.error else result

    @phase("in the optimizer's step", "weights", of_role=True)
    def optim_step(self, role: str, scale: float, rate: float) -> StepReport:
        return self.trainers[role].optim_step(scale, rate) if role in self.trainers else StepReport()

    def drop_step(self, role: str) -> None:
        if role in self.trainers:
            self.trainers[role].drop_step()

    def gradients(self, role: str, scale: float) -> list[Shard]:
        """On the CPU, where those of ranks in other processes arrive too."""
        shards = self.trainers[role].gradients(scale) if role in self.trainers else []
        return [Shard(shard.spec, shard.tensor.cpu()) for shard in shards]

    @phase("in the weight sync", "sync")
    def sync(self, version: int) -> int:
        """Gives the sampler the policy's weights. Returns the bytes that came from other ranks."""
        received = sum(part() for part in self._syncs[0])
        del self._syncs[:-1]
        if self.engine is not None:
            self.engine.set_version(version)
        return received

    @torch.no_grad()
    @phase("while copying the published weights", "save")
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
            for shards in (
                trainer.trained if trainer.decoder.spec.lora else trainer.weights,
                *trainer.optimizer.moments.values(),
            )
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
        for shard in (each for each in self.state_shards() if each.tensor.numel()):
            extremes = torch.stack(shard.tensor.aminmax())
            if not (extremes if is_moment(shard.spec.name) else extremes.square()).isfinite().all():
                names.append(shard.spec.name)
        return names

    @phase("while saving a checkpoint", "save")
    def prepare_save(self, with_published: bool) -> list[ShardSpec]:
        return self._writer.prepare(self.state_shards(with_published))

    @phase("while making room for a checkpoint", "save")
    def reserve_save(self, specs: Sequence[ShardSpec]) -> None:
        self._writer.reserve(specs, self.state_shards())

    @phase("while saving a checkpoint", "save")
    def save(self, job: SaveJob, is_last: bool) -> None:
        self._writer.save(job, self.state_shards(with_published=True), is_last)

    def copy_trained(self) -> list[Shard]:
        return [
            Shard(s.spec, s.tensor.detach().to("cpu", copy=True))
            for s in self._trained(self._policy_shards())
        ]

    @phase("while exporting the weights", "weights")
    def export(
        self, folder: Path, dtype: torch.dtype, mode: int = 0o666, assemblies: Mapping[str, Assembly] = {}
    ) -> None:
        """With any adapters merged in."""
        (shards, change), buffers, device = self._as_plain_model(dtype), self._buffer_dtypes, self.rank.device
        write_weights(
            folder, shards, dtype, device, mode, buffers=buffers, assemblies=assemblies, change=change
        )

    def _as_plain_model(self, dtype: torch.dtype) -> tuple[list[Shard], Callable[[Shard], Shard]]:
        if self.topology.spec.lora is None:
            return self._policy_shards(), lambda shard: shard
        merger = Merger(self.topology.spec, self._policy_shards(), dtype, self.rank.device)
        return merger.shards, merger.merged

    @phase("while exporting the weights", "weights")
    def compare_export(self, folder: Path, dtype: torch.dtype) -> str | None:
        """Where the files differ from the live weights, if anywhere."""
        held, change = self._as_plain_model(dtype)
        files, shards = open_source(folder, "hf"), (change(each) for each in held if each.spec.box.numel)
        for piece in (shard.narrow(box) for shard in shards for box in cut(shard.spec.box, PIECE_NUMEL)):
            live = piece.tensor.detach().to("cpu", dtype)
            files.read_into([Shard(piece.spec, written := torch.empty_like(live))])
            if not torch.equal(live, written):
                return f"{piece.spec.name} {piece.spec.box} on trainer rank {self.rank.index}"
        return None

    def free_cached_memory(self) -> tuple[int, int]:
        return free_cached_memory(self.rank.device)


def surviving(worker: Worker, kind: type[Exception], method: Callable[..., Any], *args: Any) -> Any:
    """Returns an error of that `kind`, since raising it would end the rank's group."""
    try:
        return method(worker, *args)
    except kind as error:
        return error


def loss_error(rank: int, error: BaseException) -> SynclineError:
    """What the controller raises. Unlike the loss's own exception, it can always be pickled."""
    outcome = "The step under way was dropped, and its gradient is zero again."
    if isinstance(error, InputError):
        return InputError(f"{error} {outcome}")
    trace = traceback.TracebackException.from_exception(error)
    summary = f"On rank {rank}, the loss failed with {type(error).__name__}: {trace}"
    return RunError(f"{summary}\n{outcome}\n\n{''.join(trace.format()).rstrip()}")

"""`Runtime`: a config's models on their ranks, and the calls that every training loop is made of."""

import logging
import math
import os
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from itertools import compress
from numbers import Real
from pathlib import Path
from typing import Any, NoReturn, Self, overload

import numpy as np
import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from syncline.algorithms.own_loss import OwnLoss
from syncline.algorithms.own_samples import Item, Sample, SampleBatch, make_sample, model_inputs, pack_samples
from syncline.cluster.group import torch_defaults
from syncline.cluster.start import Cluster, open_cluster
from syncline.config.load import load_config
from syncline.config.machine import require_room
from syncline.config.schema import Config
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.errors import InputError, RunError
from syncline.packed import PackedBatch, joined
from syncline.report.scrubbing import scrubbed
from syncline.runtime.inputs import Inputs
from syncline.runtime.loading import Weights
from syncline.runtime.logprob_check import LogprobCheck
from syncline.runtime.model import Model
from syncline.runtime.own_loop import read_start
from syncline.runtime.requests import read_requests
from syncline.runtime.saved_state import SavedState
from syncline.runtime.saving import Saver
from syncline.runtime.state import dump_state, read_state
from syncline.runtime.workers import Restarts, start_workers
from syncline.samples import Completion, Prompt
from syncline.sampling import Request, SamplerLost, generate, noise_key
from syncline.stopping import interrupt_deferred
from syncline.trainer.optimizer import learning_rate
from syncline.trainer.work import Loss

logger = logging.getLogger(__name__)

AnyPath = str | os.PathLike[str]
NOT_FINITE = "the gradient was not finite. Lower the learning rate, or in RL check the rewards' scale"


class Runtime:
    """A config's models on their ranks, ready to be called. docs/runtime.md is its manual."""

    def __init__(
        self, config: AnyPath | Mapping[str, Any] | Config, resume_from: AnyPath | None = None
    ) -> None:
        with scrubbed(), torch_defaults():
            loaded = load_config(config, runs_algorithm=False)
            require_room(loaded)
            inputs, weights, record = read_start(loaded, resume_from)
            self._saver = Saver(inputs, record)
            self._start(inputs, weights, None, Restarts(loaded.cluster.max_restarts), None)

    @classmethod
    def open(
        cls,
        inputs: Inputs,
        weights: Weights,
        cluster: Cluster | None = None,
        restarts: Restarts | None = None,
        output_dir: Path | None = None,
    ) -> Self:
        """For the commands, which have read and checked their inputs, and do their own saving."""
        runtime = cls.__new__(cls)
        runtime._start(inputs, weights, cluster, restarts or Restarts(0), output_dir)
        return runtime

    def _start(
        self,
        inputs: Inputs,
        weights: Weights,
        cluster: Cluster | None,
        restarts: Restarts,
        output_dir: Path | None,
    ) -> None:
        config, topology, saved = inputs.config, inputs.topology, weights.checkpoint
        self.inputs, self.config, self.total_steps = inputs, config, config.max_steps
        self.state = read_state(saved.path) if saved else {}
        progress = SavedState.of(saved) if saved else SavedState()
        self._sampled_prompts = progress.sampled_prompts
        self.detokenizer = Detokenizer(inputs.tokenizer, inputs.end_token_ids)
        self.logprob_check = LogprobCheck(topology)
        self._synced_steps: int | None = None  # the policy's, when the sampler last got its weights
        # What `sample` has given since the policy's last step, as it was then.
        self._on_policy = WeakIdKeyDictionary()  # a user's subclass of Sample may have no hash
        with ExitStack() as stack:
            cluster = cluster or stack.enter_context(
                open_cluster(config.cluster, topology.device_type, topology.ranks)
            )
            self.workers = start_workers(cluster, inputs, restarts, stack)
            if output_dir is not None:
                self.workers.require_shared(output_dir, "output_dir")
            self.workers.load(weights)
            end, owner = stack.pop_all().close, os.getpid()  # a fork that exits must leave the ranks alone
            self._end = weakref.finalize(self, lambda: end() if os.getpid() == owner else None)
        roles = {
            name: role for name, role in topology.roles.items() if name in ("policy", *topology.companions)
        }
        if config.has_reference and config.lora and "policy" in roles:  # the policy with its adapters off
            roles.setdefault("reference", replace(roles["policy"], optimizer=None))
        steps, skipped = weights.steps, {"policy": progress.step - progress.optimizer_steps}
        self.models = {
            name: Model(
                self.workers.trainers,
                name,
                role,
                inputs.processor_of(role.spec),
                steps.get(name, 0),
                skipped.get(name, 0),
            )
            for name, role in roles.items()
        }

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """Ends the ranks. Closing again does nothing."""
        self._end()

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "the loss uses the runtime, which can't go with it to the ranks. Put what it needs in sample.data."
        )

    @property
    def tokenizer(self) -> Any:
        return self.inputs.tokenizer

    @property
    def steps_done(self) -> int:
        return self.models["policy"].steps

    def sample(
        self,
        prompts: Iterable[Any],
        n: int = 1,
        max_tokens: int | None = None,
        temperature: float | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: str | Sequence[str] | None = None,
    ) -> list[list[Sample]]:
        """`n` samples for each text, list of messages or row, from the current weights."""
        with self._calling(is_interruptible=True):
            algorithm, seed = self.config.algorithm.name, self.config.seed
            if self.inputs.topology.sampler is None:
                raise InputError(f"With algorithm.name={algorithm} there is no sampler. Remove it.")
            given = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "stop": stop}
            found, n, sampling = read_requests(self.inputs, prompts, n=n, max_tokens=max_tokens, **given)
            requests = [
                Request(each.token_ids, each.max_new_tokens, key, sampling, pictures=each.pictures)
                for draw, each in enumerate(found, self._sampled_prompts)
                for key in (noise_key(seed, "sample", draw, i) for i in range(n))
            ]
            completions = iter(self._generate(found, requests) if found else ())
            self._sampled_prompts += len(found)
            return [
                [self._sample(each, next(completions), sampling.temperature) for _ in range(n)]
                for each in found
            ]

    def sync(self, version: int) -> int:
        """Gives the sampler the policy's weights, with validation. Returns the bytes that moved between ranks."""
        with interrupt_deferred():  # a sampler that is only evaluated has read the weights itself
            return self.workers.sync(version) if "policy" in self.models else 0

    def submit(self, requests: Mapping[Hashable, Request]) -> None:
        self.workers.sampler.submit(requests)

    def poll(self, request_ids: Collection[Hashable], passes: int) -> dict[Hashable, Completion]:
        with interrupt_deferred():
            return self.workers.sampler.poll(request_ids, passes)

    def cancel(self, request_ids: Collection[Hashable]) -> None:
        self.workers.sampler.cancel(request_ids)

    def wake(self) -> None:
        self.workers.sampler.wake()

    @overload
    def forward(self, samples: PackedBatch, model: str = "policy") -> np.ndarray: ...
    @overload
    def forward(self, samples: Iterable[Item], model: str = "policy") -> list[Tensor]: ...
    def forward(self, samples: Any, model: str = "policy") -> Any:
        """For each sample, the log-probs or values of its tokens, with no gradient."""
        with self._calling():
            if isinstance(samples, PackedBatch):
                return self.model(model).forward(samples)
            batch = self._pack(samples)
            return _by_sample(batch, self.model(model).forward(batch))

    def entropies(self, batch: PackedBatch) -> np.ndarray:
        """The policy's at each target, with no gradient."""
        with self._calling():
            return self.model("policy").forward_with_entropies(batch)[1]

    @overload
    def forward_backward(self, samples: PackedBatch, loss: Loss, model: str = "policy") -> np.ndarray: ...
    @overload
    def forward_backward(
        self, samples: Iterable[Item], loss: Callable[..., Tensor], model: str = "policy"
    ) -> list[Tensor]: ...
    def forward_backward(self, samples: Any, loss: Any, model: str = "policy") -> Any:
        """Adds the gradient of each sample's `loss(outputs, sample)`. Returns what `forward` would."""
        with self._calling():
            found = self._trained(model)
            if isinstance(samples, PackedBatch):
                return found.forward_backward(samples, loss, self.models.get("teacher"))
            batch, own = self._pack(samples), OwnLoss.of(loss)
            if own.needs_entropy and found.role.spec.scores:
                raise InputError(f'"{model}" gives values, which have no entropies. Remove that parameter.')
            outputs = _by_sample(batch, found.forward_backward(batch, own))
            if model == "policy":
                self._check_logprobs(batch, outputs)
            return outputs

    def divergences(self, samples: PackedBatch) -> np.ndarray:
        """[targets]: the policy's `algorithm.divergence` from the teacher, with no gradient."""
        with self._calling():
            share = self.config.algorithm.teacher_share
            return self.model("policy").divergences(samples, self.model("teacher"), share)

    def optim_step(
        self, model: str = "policy", learning_rate: float | None = None, divisor: float | None = None
    ) -> dict[str, float]:
        """One optimizer step on the gradient so far, over `divisor` or else its tokens. Returns its metrics."""
        with self._calling():
            found = self._trained(model)
            if divisor is not None:
                divisor = require_number("divisor", divisor)
            rate = self.learning_rate(model, found.steps) if learning_rate is None else learning_rate
            rate = require_number("learning_rate", rate, may_be_zero=True)
            if not found.calls:
                logger.warning(
                    'The model "%s" did not change: it has no gradient. Call forward_backward first.', model
                )
                return {"step": found.steps, "loss": 0.0, "grad_norm": 0.0, "learning_rate": rate}
            metrics = found.optim_step(rate, divisor)
            if not math.isfinite(metrics["grad_norm"]):
                logger.warning(
                    'The model "%s" did not change after step %d: %s.', model, self.steps_done, NOT_FINITE
                )
            elif model == "policy":
                self._on_policy.clear()
            return metrics

    def save(self, path: AnyPath) -> None:
        """Writes a checkpoint that `resume_from` takes, on any layout. It replaces an earlier one at `path`."""
        with self._calling():
            if busy := [name for name, model in self.models.items() if model.calls]:
                raise InputError(
                    f'The model "{busy[0]}" is in the middle of a step, whose gradient a checkpoint can\'t hold. '
                    "Save after optim_step."
                )
            self._saver.save(self.workers, self.models, path, self._sampled_prompts, dump_state(self.state))

    def export(self, path: AnyPath) -> None:
        """Writes the policy as a Hugging Face folder."""
        with self._calling():
            self._saver.export(self.workers, path, self.steps_done)

    def model(self, name: str) -> Model:
        if name not in self.models:
            key = name if name in ("reference", "critic") else f"extra.{name}"
            raise InputError(
                f'There is no model "{name}"; found {", ".join(self.models)}. Set roles.{key}={{}} to add it.'
            )
        return self.models[name]

    def _trained(self, name: str) -> Model:
        if (found := self.model(name)).role.optimizer is None:
            own = f"Set roles.extra.{name}.optimizer"
            fix = own if found.role.key.startswith("roles.extra") else "Train a model of roles.extra"
            raise InputError(f'The model "{name}" is frozen. {fix}.')
        return found

    def learning_rate(self, model: str, steps_done: int) -> float:
        """By that model's schedule, which spans the steps that it hasn't skipped."""
        found = self._trained(model)
        role, skipped = found.role, found.skipped
        assert role.optimizer is not None
        if self.total_steps is None and (setting := role.optimizer.spanning_setting):
            section = self.config.roles.companions.get(role.key.removeprefix("roles."))
            key = f"{role.key}.optimizer" if getattr(section, "optimizer", None) else "optimizer"
            raise InputError(
                f"{key}.{setting} needs to know the last step. Set max_steps, or give optim_step a "
                "learning_rate."
            )
        return learning_rate(role.optimizer, steps_done - skipped, (self.total_steps or 0) - skipped)

    @contextmanager
    def _calling(self, *, is_interruptible: bool = False) -> Iterator[None]:
        """An interrupted call would leave the ranks out of step, so a first Ctrl-C waits for its end."""
        if not self._end.alive:
            raise RunError(
                "This Runtime has been closed. Open another, with resume_from to go on from a save."
            )
        with scrubbed(), torch_defaults(), nullcontext() if is_interruptible else interrupt_deferred():
            yield

    def _generate(self, prompts: Sequence[Prompt], requests: Sequence[Request]) -> list[Completion]:
        """From the current weights. A sampler with ranks or servers of its own is replaced if it is lost."""
        loss, temperature = None, self.config.rollout.temperature
        while True:
            try:
                if loss is not None:
                    self._synced_steps = None
                    self.workers.replace_sampler(loss)
                self.workers.require_support(requests[0].sampling)
                if self._synced_steps != self.steps_done:
                    self.sync(self.steps_done)
                    if self._synced_steps is None:
                        with interrupt_deferred():
                            self.logprob_check.probe(self.models["policy"], self, prompts, temperature)
                    self._synced_steps = self.steps_done
                return generate(self, requests)
            except SamplerLost as error:
                loss = error

    def _sample(self, prompt: Prompt, completion: Completion, temperature: float) -> Sample:
        completion.text = self.detokenizer.text(prompt.token_ids, completion.token_ids.tolist())
        sample = make_sample(prompt, completion, temperature, self.inputs.sampled_architecture)
        if temperature:  # vLLM's log-probs of a greedy sample are not ours
            self._on_policy[sample] = model_inputs(sample), completion.logprobs
        return sample

    def _pack(self, samples: Iterable[Item]) -> SampleBatch:
        inputs, temperature = self.inputs, self.config.rollout.temperature
        return pack_samples(samples, inputs.spec.config.vocab_size, temperature, inputs.sampled_architecture)

    def _check_logprobs(self, batch: SampleBatch, outputs: Sequence[Tensor]) -> None:
        gaps = [
            logprobs.numpy() - drawn[1]
            for sample, logprobs in zip(compress(batch.samples, batch.opens_sample), outputs, strict=True)
            if (drawn := self._on_policy.get(sample)) and drawn[0] == model_inputs(sample)
        ]
        self.logprob_check.require(joined(gaps), batch.temperatures.min(initial=1.0))


def require_number(name: str, value: Any, *, may_be_zero: bool = False) -> float:
    """A tensor or an array of one element will do."""
    number = value.item() if isinstance(value, Tensor | np.ndarray) and math.prod(value.shape) == 1 else value
    if not isinstance(number, Real) or not 0 <= float(number) < math.inf or not (number or may_be_zero):
        raise InputError(
            f"Got {name}={value!r:.60}. Use a number {'of 0 or more' if may_be_zero else 'above 0'}."
        )
    return float(number)


def _by_sample(batch: PackedBatch, outputs: np.ndarray) -> list[Tensor]:
    return [
        torch.tensor(part, dtype=torch.float32)
        for part in np.split(outputs, batch.sample_counts.cumsum())[:-1]
    ]

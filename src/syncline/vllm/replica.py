"""A completion from one vLLM server: one request, with token ids in and out."""

import asyncio
import io
import uuid
from base64 import b64decode
from concurrent.futures import Future
from http import HTTPStatus
from typing import Any

import numpy as np

from syncline.errors import InputError, RunError
from syncline.models.sizes import expert_count, expert_layers
from syncline.replay import Replay, expert_dtype, kept_set
from syncline.samples import Completion
from syncline.sampling import Request
from syncline.vllm.server import Refusal, Server
from syncline.vllm.server_settings import read_settings
from syncline.vllm.settings import VllmSettings
from syncline.vllm.support import PROCESSED

_GENERATE = "/inference/v1/generate"
_ATTEMPTS = 3
_NOT_FINITE = -9999.0  # what vLLM sends for NaN and -inf
_ADVICE = {
    HTTPStatus.NOT_FOUND: "Start it with --enable-scale-out.",
    HTTPStatus.UNAUTHORIZED: "Put its key in VLLM_API_KEY.",
}


class Replica:
    """One server, and the translation between its API and requests and completions."""

    def __init__(self, server: Server, settings: VllmSettings, connections: int) -> None:
        self.server, self.settings = server, read_settings(server, settings)
        self._end_token_ids = sorted(settings.sampler.end_token_ids)
        model = settings.sampler.spec.config
        self._vocab_size, self._expert_layers = model.vocab_size, expert_layers(model)
        self._expert_dtype = expert_dtype(expert_count(model))
        # A server that was restarted, or that another run has synced, doesn't label its tokens with this.
        self._tag = f"syncline-{uuid.uuid4().hex}-"
        self._connections = asyncio.Semaphore(connections)

    def label(self, version: int) -> str:
        return f"{self._tag}{version}"

    def submit(self, request: Request) -> Future[Completion]:
        if (length := len(request.prompt_ids) + request.max_new_tokens) > self.settings.max_length:
            raise InputError(
                f"{self.server.name} takes {self.settings.max_length} tokens, but one prompt and its completion "
                f"may need {length}. Raise its --max-model-len, or set data.max_length={self.settings.max_length}."
            )
        return self.server.start(self._sample(request))

    async def _sample(self, request: Request) -> Completion:
        body = {"token_ids": request.prompt_ids, "sampling_params": self._parameters(request)}
        for _ in range(_ATTEMPTS):
            try:
                async with self._connections:
                    choice = (await self.server.request(_GENERATE, body))["choices"][0]
                if choice["finish_reason"] in ("stop", "length"):
                    return self._completion(choice, request)
            except Refusal as error:
                if error.status in _ADVICE:
                    raise InputError(f"{error} {_ADVICE[HTTPStatus(error.status)]}") from error
                raise
            except (LookupError, TypeError, ValueError) as error:
                raise RunError(f"{self.server.name} doesn't answer as vLLM 0.33 does ({error!r}).") from error
        raise self.server.lose(f"broke off a completion ({choice['finish_reason']}), {_ATTEMPTS} times")

    def _parameters(self, request: Request) -> dict[str, Any]:
        sampling = request.sampling
        temperature, top_k = sampling.temperature, sampling.top_k
        if self.settings.reports_kept:  # it then takes neither as 0
            temperature, top_k = (temperature, top_k or self._vocab_size) if temperature else (1.0, 1)
        return {
            "n": 1,  # with more, the samples' seeds are consecutive
            "seed": request.noise_key >> 1,  # a signed 64-bit number
            "max_tokens": request.max_new_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": sampling.top_p,
            "logprobs": 0,
            "flat_logprobs": True,  # or it keeps objects for each token, and stalls in collecting them
            "ignore_eos": True,  # the server's idea of the end tokens gives way to ours
            "stop_token_ids": self._end_token_ids,
            "stop": list(sampling.stop),
            "detokenize": bool(sampling.stop),
            "skip_special_tokens": False,
            "spaces_between_special_tokens": False,
            **(
                {"routed_experts_prompt_start": request.experts_from} if self.settings.reports_experts else {}
            ),
        }

    def _completion(self, choice: dict[str, Any], request: Request) -> Completion:
        token_ids, versions, sampling = choice["token_ids"], [], request.sampling
        for span in choice["weight_versions"]:
            if not span["version"].startswith(self._tag):
                raise self.server.lose(
                    f"sampled from weights labelled {span['version']!r}: it was restarted, or another run uses it"
                )
            versions += [int(span["version"].removeprefix(self._tag))] * (span["end"] - span["start"])
        logprobs = [each["logprob"] for each in choice["logprobs"]["content"][: len(token_ids)]]
        if not 0 < len(token_ids) == len(logprobs) == len(versions):
            raise ValueError(
                f"{len(token_ids)} tokens, {len(logprobs)} log-probs and {len(versions)} versions"
            )
        if min(logprobs) <= _NOT_FINITE:
            raise RunError(
                f"The logits of {self.server.name} are not finite with the weights of version {versions[-1]}. If "
                "training made them so, lower optimizer.learning_rate; at version 0, check the model's files."
            )
        # vLLM gives no entropies. For a token drawn from the whole distribution, -log p is a fair estimate.
        is_scaled = sampling.temperature == 1 or self.settings.logprob_mode == PROCESSED
        is_fair = is_scaled and sampling.temperature > 0 and not sampling.cuts
        entropies = np.negative(logprobs if is_fair else [])
        return Completion(
            token_ids,
            np.array(logprobs),
            entropies,
            np.array(versions),
            choice["finish_reason"],
            replay=self._replay(choice, request) or None,
        )

    def _replay(self, choice: dict[str, Any], request: Request) -> Replay:
        count, sampling = len(choice["token_ids"]), request.sampling
        kept: tuple[bytes, ...] = ()
        if sampling.reports_kept and self.settings.reports_kept:
            kept = tuple(map(kept_set, choice["sampling_mask"][:count]))
            if len(kept) < count:
                raise ValueError(f"{count} tokens, and {len(kept)} sets of kept tokens")
        if not (sampling.reports_experts and self.settings.reports_experts):
            return Replay(kept)
        # It has a row for every token but the last, and a column for every layer.
        rows = np.load(io.BytesIO(b64decode(choice["routed_experts"])))
        of_prompt = len(request.prompt_ids) - request.experts_from
        if len(rows) < (computed := of_prompt + count - 1):
            raise ValueError(f"{computed} tokens were computed, and {len(rows)} have experts")
        parts = (part for part in (rows[:of_prompt], rows[of_prompt:computed]) if len(part))
        return Replay(kept, tuple(part[:, self._expert_layers].astype(self._expert_dtype) for part in parts))

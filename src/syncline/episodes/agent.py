"""A run's agent: its processes, its endpoint, and one episode from its key's birth to its death."""

import base64
import logging
import re
import secrets
import threading
from collections import Counter
from collections.abc import Coroutine
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import psutil

from syncline.config.machine import raise_open_files
from syncline.config.schema import Config
from syncline.data.prompts import Prompts, agent_template_arguments
from syncline.episodes.agent_host import GIVEN, Ending
from syncline.episodes.agent_pool import AgentPool
from syncline.episodes.endpoint.callers import MOST_CALLS, EpisodeCaller
from syncline.episodes.endpoint.queue import SamplerQueue
from syncline.episodes.endpoint.tokens import ServedModel
from syncline.episodes.host import Source
from syncline.episodes.record import as_completion
from syncline.episodes.runner import EpisodeRequest
from syncline.errors import InputError
from syncline.messages import with_image_parts
from syncline.pictures import as_images, file_kind
from syncline.processes.pool import Signalled
from syncline.processes.values import without_middle
from syncline.samples import Completion, EpisodeRecord, Prompt
from syncline.sampling import noise_key

logger = logging.getLogger(__name__)

_MOST_AGENTS, _AGENT_BYTES = 256, 64 * 2**20  # for `auto`: one for so much of the machine's memory
_FILES_EACH, _OTHER_FILES = 4, 128  # an episode's are to its process, from its client and to vLLM
_SHOWN_CHARACTERS = 8_000  # of a fault
_NO_CALL = "never called the model, or had no reply from it."
_NO_CLIENT = " Give its client the base_url and the api_key."


class Agent:
    """Holds processes and a listening socket until `close()`."""

    def __init__(self, source: Source, config: Config) -> None:
        # Not before it is needed, as aiohttp is slow to import.
        from syncline.episodes.endpoint.server import Endpoint, listen, local_host

        self._config, self._model_name = config.episodes, Path(config.model.path).name
        self._callers: dict[str, EpisodeCaller] = {}  # by key
        self._model: ServedModel | None = None
        self._faults: Counter[str] = Counter()  # by kind
        self._closing, self._is_closed = threading.Lock(), False
        self.max_concurrency = _max_concurrency(config)
        self.shares_cores = False  # with the sampler
        with ExitStack() as stack:
            try:
                listening = stack.enter_context(listen(self._config.host, 0))
            except (OSError, UnicodeError) as error:
                raise InputError(
                    f"episodes.host={self._config.host} can't be listened on ({error}). Use an address of this machine."
                ) from None
            # Before there is a thread: an agent that has no pickle reaches its processes in a fork of this one.
            self.pool = stack.enter_context(
                closing(AgentPool(source, local_host(listening), self._config.timeout_s))
            )
            self.endpoint = stack.enter_context(closing(Endpoint(listening, self._callers.get)))
            self._stack = stack.pop_all()
        self.name = self.pool.contents.name

    def close(self) -> None:
        with self._closing:
            self._is_closed = True
        self._stack.close()

    def finish(self, work: Coroutine[Any, Any, None]) -> None:
        """Runs it on the endpoint's loop, unless that has ended: the sampler's thread may outlast the run."""
        with self._closing:
            if self._is_closed:
                work.close()
            else:
                self.endpoint.start(work).result()

    def prepare(self, prompts: Prompts, end_token_ids: frozenset[int]) -> None:
        """Refuses rows that it can't be called with, and learns of the model from the first that it is shown."""
        columns, key = prompts.rows.column_names, prompts.rows.key
        if taken := [name for name in GIVEN[:2] if name in columns]:
            raise InputError(
                f'{key} has a column "{taken[0]}", but the agent gets the endpoint\'s under that name. '
                f"Give it another: data.columns.row_{taken[0]}={taken[0]}."
            )
        if missing := sorted(self.pool.contents.parameters.required - {*GIVEN, *columns}):
            raise InputError(
                f'The agent "{self.name}" needs the column "{missing[0]}", which {key} lacks; found '
                f"{', '.join(sorted(columns))}. Set data.columns.{missing[0]}=COLUMN, or give it a default."
            )
        self._model = self._model or ServedModel(
            self._model_name,
            prompts.tokenizer,
            end_token_ids,
            prompts.max_length,
            prompts.vocab_size,
            prompts.processor,
            prompts.defaults,
        )

    async def play(self, request: EpisodeRequest, queue: SamplerQueue) -> Completion:
        """On the endpoint's loop. Raises `Stopped` if a stop may have changed the episode."""
        prompt, seed = request.prompt, noise_key(*request.coordinates)
        for _ in range(2):  # if a signal comes again, it may be the agent that sends it
            key = f"sk-{secrets.token_hex(16)}"
            self._callers[key] = caller = self._caller(request, queue)
            try:
                ending = await self.pool.run(caller, seed, self._arguments(prompt, key), prompt.place)
                break
            except Signalled as signalled:
                ending = Ending(fault=str(signalled))
            finally:
                del self._callers[key]
        return self._completion(prompt, caller, ending)

    def _caller(self, request: EpisodeRequest, queue: SamplerQueue) -> EpisodeCaller:
        assert self._model is not None
        answered = self._config.max_tool_calling_iterations
        return EpisodeCaller(
            self._model,
            queue,
            request.sampling,
            request.prompt.max_new_tokens,
            coordinates=request.coordinates,
            template_arguments=agent_template_arguments(request.prompt.columns),
            most_calls=MOST_CALLS if answered is None else answered + 1,
        )

    def _arguments(self, prompt: Prompt, key: str) -> dict[str, Any]:
        parameters = self.pool.contents.parameters
        offered = dict.fromkeys(parameters.required) | as_images(prompt.columns)
        asked = (
            prompt.content if isinstance(prompt.content, str) else with_image_parts(prompt.content, _as_url)
        )
        return parameters.taken(offered | {"base_url": self.endpoint.url, "api_key": key, "prompt": asked})

    def _completion(self, prompt: Prompt, caller: EpisodeCaller, ending: Ending) -> Completion:
        choices = caller.delivered
        asked = (
            [{"role": "user", "content": prompt.content}]
            if isinstance(prompt.content, str)
            else prompt.content
        )
        record = EpisodeRecord(asked, environment={}, environment_reward=ending.reward)
        record.tool_failures = sum(each.malformed_calls for each in choices)
        record.tool_calls = record.tool_failures + sum(len(each.turn.calls) for each in choices)
        if fault := ending.fault or (None if choices else _NO_CALL + (caller.refusal or _NO_CLIENT)):
            record.fault = without_middle(fault, _SHOWN_CHARACTERS)
            self._warn(prompt, record.fault)
        return as_completion([each.exchange for each in choices], record)

    def _warn(self, prompt: Prompt, fault: str) -> None:
        """Faults that pass through the same lines are shown once, and then briefly the 10th, the 100th and so on."""
        lines = fault.splitlines()
        places = "\n".join(line for line in lines if line.startswith('  File "'))
        self._faults[kind := places or re.sub(r"\d+", "", fault)] += 1
        if (count := self._faults[kind]) == 1:
            logger.warning('The agent "%s" on %s failed. It %s', self.name, prompt.place, fault)
        elif str(count).rstrip("0") == "1":
            last = next(line for line in reversed(lines) if not line.startswith(" "))
            fault = (lines[0] if last == lines[0] else f"{lines[0]} {last}")[:300].removesuffix(" It was at:")
            message = 'The agent "%s" has failed like this %d times, last on %s. It %s'
            logger.warning(message, self.name, count, prompt.place, fault)


def _as_url(part: dict[str, Any]) -> dict[str, Any]:
    """An image part as a client sends it."""
    data = part["image"].data
    url = f"data:image/{file_kind(data)};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _max_concurrency(config: Config) -> int:
    given, allowed = config.episodes.max_concurrency, raise_open_files()
    # Under async, the episodes of training keep their processes during an evaluation.
    each = _FILES_EACH * (
        2 if config.driver.mode == "async" and (config.data.eval or config.eval.every) else 1
    )
    room = max(1, (allowed - _OTHER_FILES) // each)
    if given == "auto":
        return min(_MOST_AGENTS, psutil.virtual_memory().total // _AGENT_BYTES, room)
    if given > room:
        raise InputError(
            f"episodes.max_concurrency={given}, but the limit on open files (ulimit -n) is {allowed}. "
            f"Raise the limit, or use {room} or fewer."
        )
    return given

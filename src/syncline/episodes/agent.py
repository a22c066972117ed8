"""A run's agent: its processes, its endpoint, and one episode from its key's birth to its death."""

import logging
import secrets
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import psutil

from syncline.config.schema import Config
from syncline.config.secrets import scrub
from syncline.data.forms.arguments import template_arguments
from syncline.data.prompts import Prompts
from syncline.episodes.agent_host import GIVEN, Ending
from syncline.episodes.agent_pool import AgentPool
from syncline.episodes.endpoint.callers import MOST_CALLS, EpisodeCaller
from syncline.episodes.endpoint.queue import SamplerQueue
from syncline.episodes.endpoint.tokens import ServedModel
from syncline.episodes.host import Source
from syncline.episodes.record import as_completion
from syncline.episodes.runner import EpisodeRequest
from syncline.errors import InputError
from syncline.processes.pool import Signalled
from syncline.samples import Completion, EpisodeRecord, Prompt
from syncline.sampling import noise_key

logger = logging.getLogger(__name__)

_MOST_AGENTS, _AGENT_BYTES = 256, 64 * 2**20  # for `auto`: one for so much of the machine's memory
_SHOWN_CHARACTERS = 8_000  # of a fault
_NO_CALL = "never called the model, or had no reply from it. Give its client the base_url and the api_key."


class Agent:
    """Holds processes and a listening socket until `close()`."""

    def __init__(self, source: Source, config: Config) -> None:
        from syncline.episodes.endpoint.server import (  # aiohttp is slow to import
            Endpoint,
            listen,
            local_host,
        )

        self._config, self._model_name = config.episodes, Path(config.model.path).name
        self._callers: dict[str, EpisodeCaller] = {}  # by key
        self._model: ServedModel | None = None
        self._warned: set[str] = set()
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
            self.close = stack.pop_all().close
        self.name = self.pool.contents.name

    @property
    def max_concurrency(self) -> int:
        given = self._config.max_concurrency
        return min(_MOST_AGENTS, psutil.virtual_memory().total // _AGENT_BYTES) if given == "auto" else given

    def prepare(self, prompts: Prompts, end_token_ids: frozenset[int]) -> None:
        """Refuses rows that it can't be called with, and learns of the model from the first that it is shown."""
        columns, key = prompts.rows.column_names, prompts.rows.key
        if taken := [name for name in GIVEN[:2] if name in columns]:
            raise InputError(
                f'{key} has a column "{taken[0]}", but the agent gets the endpoint\'s under that name. '
                f"Give it another: data.columns.row_{taken[0]}={taken[0]}."
            )
        if missing := sorted(self.pool.contents.required - {*GIVEN, *columns}):
            raise InputError(
                f'The agent "{self.name}" needs the column "{missing[0]}", which {key} lacks; found '
                f"{', '.join(sorted(columns))}. Set data.columns.{missing[0]}=COLUMN, or give it a default."
            )
        self._max_tokens = prompts.max_completion_length
        self._model = self._model or ServedModel(
            self._model_name, prompts.tokenizer, end_token_ids, prompts.max_length, prompts.vocab_size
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
        arguments, answered = (
            template_arguments(request.prompt.columns),
            self._config.max_tool_calling_iterations,
        )
        del arguments["tools"]
        return EpisodeCaller(
            self._model,
            queue,
            request.sampling,
            self._max_tokens,
            coordinates=request.coordinates,
            template_arguments=arguments,
            most_calls=MOST_CALLS if answered is None else answered + 1,
        )

    def _arguments(self, prompt: Prompt, key: str) -> dict[str, Any]:
        contents = self.pool.contents
        offered = dict.fromkeys(contents.required) | prompt.columns
        offered |= {"base_url": self.endpoint.url, "api_key": key, "prompt": prompt.content}
        return {
            name: value for name, value in offered.items() if contents.takes_any or name in contents.named
        }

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
        if fault := ending.fault or (None if choices else _NO_CALL):
            text, half = scrub(fault), _SHOWN_CHARACTERS // 2
            record.fault = text if len(text) <= 2 * half else f"{text[:half]} [...] {text[-half:]}"
            self._warn(prompt, record.fault)
        return as_completion([each.exchange for each in choices], record)

    def _warn(self, prompt: Prompt, fault: str) -> None:
        """A traceback is shown once for the lines that it passes through."""
        lines = fault.splitlines()
        places = "\n".join(line for line in lines if line.startswith('  File "'))
        if places and places in self._warned:
            last = next(line for line in reversed(lines) if not line.startswith(" "))
            fault = (lines[0] if last == lines[0] else f"{lines[0]} {last}")[:300].removesuffix(" It was at:")
        self._warned.add(places)
        logger.warning('The agent "%s" on %s failed. It %s', self.name, prompt.place, fault)

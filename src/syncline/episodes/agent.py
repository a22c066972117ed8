"""A run's agent: its processes, its endpoint, and one episode from its key's birth to its death."""

import asyncio
import logging
import secrets
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil

from syncline.config.schema import Config
from syncline.config.secrets import scrub
from syncline.data.forms.arguments import template_arguments
from syncline.data.prompts import Prompts
from syncline.episodes.agent_host import GIVEN, STACK_SIGNAL, AgentContents, AgentHost, Ending
from syncline.episodes.endpoint.callers import MOST_CALLS, EpisodeCaller
from syncline.episodes.endpoint.queue import SamplerQueue
from syncline.episodes.endpoint.tokens import ServedModel
from syncline.episodes.host import Source
from syncline.episodes.record import as_completion
from syncline.episodes.runner import EpisodeRequest
from syncline.errors import InputError, RunError
from syncline.processes.deadline import Deadline
from syncline.processes.pool import LOAD_TIMEOUT_S, Answer, Pool, ProcessLost, Signalled, UserProcess
from syncline.processes.user_code import remember_bound
from syncline.samples import Completion, EpisodeRecord, Prompt
from syncline.sampling import noise_key

if TYPE_CHECKING:
    from syncline.episodes.endpoint.server import Endpoint

logger = logging.getLogger(__name__)

_MOST_AGENTS, _AGENT_BYTES = 256, 64 * 2**20  # for `auto`: one for so much of the machine's memory
_LOOK_S = 0.5  # between two looks at an episode's deadline
_STACK_WAIT_S = 1.0
_QUIET_S = (
    0.2  # after so long with no news, the agents that are still at work are taken to wait for something
)
_SHOWN_CHARACTERS = 8_000  # of a fault
_NO_CALL = "never called the model, or had no reply from it. Give its client the base_url and the api_key."


class Agent:
    """Each episode under way has a process to itself, so that what it changes or breaks there is its own."""

    endpoint: "Endpoint"

    def __init__(self, source: Source, config: Config) -> None:
        from syncline.episodes.endpoint.server import Endpoint, listen  # aiohttp is slow to import

        self._config, self._name = config.episodes, Path(config.model.path).name
        self._callers: dict[str, EpisodeCaller] = {}  # by key
        self._model: ServedModel | None = None
        self._warned: set[str] = set()
        self._acting: set[EpisodeCaller] = set()  # the episodes that don't wait for the model
        self._changed_at = 0.0
        self.shares_cores = False  # with the sampler
        remember_bound(source)
        with ExitStack() as stack:
            # Before there is any socket or thread: an agent that has no pickle gets there by a fork.
            self._pool = Pool(AgentHost, source, self._load, preloads=True)
            stack.callback(self._pool.close)
            if self._pool.contents.imports:
                self._pool.preload(self._pool.contents.imports)
            try:
                listening = listen(self._config.host, 0)
            except (OSError, UnicodeError) as error:
                raise InputError(
                    f"episodes.host={self._config.host} can't be listened on ({error}). Use an address of this machine."
                ) from None
            self.endpoint = Endpoint(listening, self._callers.get)
            stack.callback(self.endpoint.close)
            self._starters = ThreadPoolExecutor(psutil.cpu_count() or 1, "syncline_agents")
            stack.callback(self._starters.shutdown, wait=False, cancel_futures=True)
            self.close = stack.pop_all().close

    @property
    def name(self) -> str:
        return self._pool.contents.name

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
        if missing := sorted(self._pool.contents.required - {*GIVEN, *columns}):
            raise InputError(
                f'The agent "{self.name}" needs the column "{missing[0]}", which {key} lacks; found '
                f"{', '.join(sorted(columns))}. Set data.columns.{missing[0]}=COLUMN, or give it a default."
            )
        self._max_tokens = prompts.max_completion_length
        self._model = self._model or ServedModel(
            self._name, prompts.tokenizer, end_token_ids, prompts.max_length, prompts.vocab_size
        )

    @property
    def needs_cores(self) -> bool:
        """Whether the sampler should wait, as agents are at work and keep arriving at their next calls. On a CPU,
        all the threads of a pass stall whenever one of them has to make way."""
        return self.shares_cores and bool(self._acting) and time.monotonic() - self._changed_at < _QUIET_S

    def check_stop(self) -> None:
        self._pool.check_stop()

    async def play(self, request: EpisodeRequest, queue: SamplerQueue) -> Completion:
        """On the endpoint's loop. Raises `Stopped` if a stop may have changed the episode."""
        with suppress(Signalled):
            return await self._play(request, queue, is_last_try=False)
        return await self._play(request, queue, is_last_try=True)

    async def _play(self, request: EpisodeRequest, queue: SamplerQueue, *, is_last_try: bool) -> Completion:
        caller, key, prompt = self._caller(request, queue), f"sk-{secrets.token_hex(16)}", request.prompt
        process = await self._take(caller)
        try:
            self._callers[key] = caller
            try:
                seed = noise_key(*request.coordinates)
                process.send(("run", (seed, self.endpoint.host, self._arguments(prompt, key))))
                answer = await self._await_end(process, caller)
            finally:
                del self._callers[key]
                await caller.close()
            ending = answer.value if answer.kind == "done" else Ending(fault=answer.value, left_programs=True)
            verify = partial(self._pool.verify, failed=bool(ending.fault), ran_programs=answer.ran_programs)
            try:
                await asyncio.to_thread(verify, process)
            except Signalled as signalled:
                if not is_last_try:
                    raise
                ending = Ending(fault=str(signalled), left_programs=True)  # again, so it may be what sends it
            if answer.kind == "error":
                raise InputError(f'The agent "{self.name}" on {prompt.place}: {scrub(answer.value)}')
        except BaseException:
            _discard(process)
            raise
        if ending.left_programs:
            await asyncio.to_thread(process.kill)
        else:
            self._pool.give_back(process)
        return self._completion(prompt, caller, ending)

    def _load(self, pool: Pool[AgentContents], process: UserProcess) -> AgentContents:
        answer = pool.call(process, LOAD_TIMEOUT_S, "load", not hasattr(self, "_pool"))
        try:
            return answer.result()
        except ProcessLost as loss:
            raise InputError(f"episodes.agent: loading it {loss}. See what importing it does.") from None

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
        contents = self._pool.contents
        offered = dict.fromkeys(contents.required) | prompt.columns
        offered |= {"base_url": self.endpoint.url, "api_key": key, "prompt": prompt.content}
        return {
            name: value for name, value in offered.items() if contents.takes_any or name in contents.named
        }

    async def _take(self, caller: EpisodeCaller) -> UserProcess:
        self._note(caller, is_acting=True)
        taking = self._starters.submit(self._pool.take)
        try:
            return await asyncio.wrap_future(taking)
        except asyncio.CancelledError:
            taking.add_done_callback(self._give_back)
            raise
        except OSError as error:
            raise RunError(
                f"Another process for the agent can't be started ({error}). Lower episodes.max_concurrency."
            ) from None
        finally:
            self._note(caller, is_acting=False)

    def _give_back(self, taking: Future[UserProcess]) -> None:
        if not taking.cancelled() and not taking.exception():
            self._pool.give_back(taking.result())

    async def _await_end(self, process: UserProcess, caller: EpisodeCaller) -> Answer:
        """The deadline starts again at each reply, and doesn't run while the agent waits for one."""
        timeout_s, answered, woken = self._config.timeout_s, caller.answered, asyncio.Event()
        deadline, caller.on_change = Deadline(timeout_s, _LOOK_S), woken.set
        try:
            while True:
                self._note(caller, is_acting=not caller.waiting)
                wait_s = None if caller.waiting else min(_LOOK_S, timeout_s)
                for message in await _receive(process, wait_s, woken):
                    if isinstance(message, Answer):
                        return message
                if caller.answered != answered:
                    deadline, answered = Deadline(timeout_s, _LOOK_S), caller.answered
                elif wait_s is None:
                    deadline.skip()
                elif deadline.has_passed() and not caller.waiting:
                    late = f"neither called the model nor ended in {timeout_s:g} s (episodes.timeout_s)."
                    return Answer("crashed", late + await _whereabouts(process))
        finally:
            self._note(caller, is_acting=False)

    def _note(self, caller: EpisodeCaller, *, is_acting: bool) -> None:
        if is_acting != (caller in self._acting):
            self._acting ^= {caller}
            self._changed_at = time.monotonic()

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


async def _receive(process: UserProcess, wait_s: float | None, woken: asyncio.Event) -> list[Any]:
    """Waits no longer once `woken` is set."""
    loop, channel = asyncio.get_running_loop(), process.child.channel.fileno()
    loop.add_reader(channel, woken.set)
    try:
        with suppress(TimeoutError):
            async with asyncio.timeout(wait_s):
                await woken.wait()
    finally:
        loop.remove_reader(channel)
    woken.clear()
    return process.receive(0)


async def _whereabouts(process: UserProcess) -> str:
    """Its stack, unless it is stuck where Python can't be interrupted."""
    with suppress(psutil.Error):
        if not process.child.has_ended() and process.child.process:
            process.child.process.send_signal(STACK_SIGNAL)
            return "".join(
                f" It was at:\n{m}"
                for m in await _receive(process, _STACK_WAIT_S, asyncio.Event())
                if isinstance(m, str)
            )
    return ""


def _discard(process: UserProcess) -> None:
    """Without waiting for its end."""
    process.child.kill()
    with suppress(RuntimeError):  # the interpreter is exiting
        asyncio.get_running_loop().run_in_executor(None, process.kill)

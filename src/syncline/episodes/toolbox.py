"""A run's tools and environment, or its agent, from the config or from Python, for as long as the run lasts."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from syncline.config.schema import Config
from syncline.data.prompts import Prompts
from syncline.episodes.agent import Agent
from syncline.episodes.agent_runner import AgentRunner
from syncline.episodes.call_format import ToolCallFormat
from syncline.episodes.episode import EpisodeSettings
from syncline.episodes.host import Source, Sources
from syncline.episodes.runner import EpisodeRunner
from syncline.episodes.session import open_pool
from syncline.errors import InputError
from syncline.processes.values import shown
from syncline.sampling import Sampler

Episodes = EpisodeSettings | Agent


def open_runner(episodes: Episodes, sampler: Sampler, *, overlaps: bool) -> EpisodeRunner | AgentRunner:
    """Agents always overlap: one may wait for another, as for a lock, so none can be made to wait for all."""
    if isinstance(episodes, Agent):
        return AgentRunner(episodes, sampler)
    return EpisodeRunner(episodes, sampler, overlaps=overlaps)


class Toolbox(AbstractContextManager["Toolbox"]):
    """Starts the processes that run tools, environments or an agent, and shows the model its tools."""

    def __init__(
        self,
        config: Config,
        tools: Sequence[Source] | Source | None = None,
        environment_factory: Source | None = None,
        agent: Source | None = None,
    ) -> None:
        self._config, self._pool, self.agent = config.episodes, None, None
        agent = config.episodes.agent if agent is None else agent
        sources = _sources(config, tools, environment_factory, agent)
        if agent is None and config.episodes.changed("host"):
            raise InputError(
                "episodes.host has no effect without an agent. Set episodes.agent, or remove it."
            )
        if agent is not None:
            self.agent = Agent(agent, config)
        elif sources.tools or sources.environment_factory is not None:
            self._pool = open_pool(sources)
        elif idle := config.episodes.changed("max_tool_calling_iterations", "timeout_s", "max_concurrency"):
            raise InputError(
                f"episodes.{idle[0]} has no effect without tools. Set episodes.tools, "
                "episodes.environment_factory or episodes.agent, or remove it."
            )
        self.episodes: Episodes | None = None  # once `offer` has seen the tokenizer
        self._schemas: list[dict[str, Any]] = []

    def __exit__(self, *_: object) -> None:
        for each in filter(None, [self._pool, self.agent]):
            each.close()

    @property
    def rewards(self) -> list[Callable[..., Any]]:
        """The environment's own reward, under its class's name, if it has one. Or the agent's, under its name."""
        if self.agent is not None:
            name = self.agent.name
        elif self._pool is not None and "get_reward" in self._pool.contents.hooks:
            name = self._pool.contents.environment or ""
        else:
            return []

        def reward(environments: list[Any]) -> list[float | None]:
            return [environment.get_reward() for environment in environments]

        reward.__name__ = name
        return [reward]

    def offer(self, prompts: Prompts, end_token_ids: frozenset[int]) -> Prompts:
        """The same rows, with the tools in their prompts. An agent gets them as they are."""
        if self.agent is not None:
            self.agent.prepare(prompts, end_token_ids)
            self.episodes = self.agent
        if self._pool is None:
            return prompts
        if self.episodes is None:
            self._schemas = [tool.schema(prompts.tokenizer) for tool in self._pool.contents.tools]
            has_replies = "get_reply" in self._pool.contents.hooks
            call_format = ToolCallFormat(
                prompts.tokenizer, end_token_ids, self._schemas, has_replies, prompts.processor
            )
            for tool in self._pool.contents.tools:
                if tool.returns_picture:
                    call_format.require_pictures(tool.name)
            self.episodes = EpisodeSettings(self._config, self._pool, call_format, prompts.max_length)
        return prompts.with_tools(self._schemas)


def _sources(
    config: Config, tools: Sequence[Source] | Source | None, factory: Source | None, agent: Source | None
) -> Sources:
    tools = config.episodes.tools if tools is None else tools
    listed: tuple[Any, ...] = tuple(tools) if isinstance(tools, list | tuple) else (tools,)
    factory = config.episodes.environment_factory if factory is None else factory
    given = {f"tools[{index}]": tool for index, tool in enumerate(listed)}
    given |= {k: v for k, v in {"environment_factory": factory, "agent": agent}.items() if v is not None}
    for name, source in given.items():
        if not callable(source) and not (isinstance(source, str) and all(source.rpartition(":"))):
            raise InputError(f"{name} is {shown(source)}. Give a function, FILE.py:NAME or MODULE:NAME.")
    if agent is not None and len(given) > 1:
        raise InputError(
            f"episodes.agent can't be used with episodes.{'tools' if listed else 'environment_factory'}: an agent "
            "runs its own tools. Remove one."
        )
    return Sources(listed, factory)

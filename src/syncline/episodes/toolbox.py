"""A run's tools and environment, from the config or from Python, for as long as the run lasts."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

from syncline.config.schema import Config
from syncline.data.prompts import Prompts
from syncline.episodes.call_format import ToolCallFormat
from syncline.episodes.episode import EpisodeSettings
from syncline.episodes.host import Source, Sources
from syncline.episodes.session import open_pool
from syncline.errors import InputError
from syncline.processes.values import shown


class Toolbox(AbstractContextManager["Toolbox"]):
    """Starts the processes that run tools and environments, and shows the tools to the model, if a run has any."""

    def __init__(
        self,
        config: Config,
        tools: Sequence[Source] | Source | None = None,
        environment_factory: Source | None = None,
    ) -> None:
        self._config, self._pool = config.episodes, None
        sources = _sources(config, tools, environment_factory)
        if sources.tools or sources.environment_factory is not None:
            self._pool = open_pool(sources)
        elif idle := config.episodes.changed("max_tool_calling_iterations", "timeout_s", "max_concurrency"):
            raise InputError(
                f"episodes.{idle[0]} has no effect without tools. Set episodes.tools or "
                "episodes.environment_factory, or remove it."
            )
        self.episodes: EpisodeSettings | None = None  # once `offer` has seen the tokenizer
        self._schemas: list[dict[str, Any]] = []

    def __exit__(self, *_: object) -> None:
        if self._pool is not None:
            self._pool.close()

    @property
    def rewards(self) -> list[Callable[..., Any]]:
        """The environment's own reward, under its class's name, if it has one."""
        if self._pool is None or "get_reward" not in self._pool.contents.hooks:
            return []

        def reward(environments: list[Any]) -> list[float | None]:
            return [environment.get_reward() for environment in environments]

        reward.__name__ = self._pool.contents.environment or ""
        return [reward]

    def offer(self, prompts: Prompts, end_token_ids: frozenset[int]) -> Prompts:
        """The same rows, with the tools in their prompts."""
        if self._pool is None:
            return prompts
        if self.episodes is None:
            self._schemas = [tool.schema(prompts.tokenizer) for tool in self._pool.contents.tools]
            has_replies = "get_reply" in self._pool.contents.hooks
            call_format = ToolCallFormat(prompts.tokenizer, end_token_ids, self._schemas, has_replies)
            self.episodes = EpisodeSettings(
                self._config, self._pool, call_format, prompts.max_length, prompts.max_completion_length
            )
        return prompts.with_tools(self._schemas)


def _sources(config: Config, tools: Sequence[Source] | Source | None, factory: Source | None) -> Sources:
    tools = config.episodes.tools if tools is None else tools
    listed: tuple[Any, ...] = tuple(tools) if isinstance(tools, list | tuple) else (tools,)
    factory = config.episodes.environment_factory if factory is None else factory
    given = {f"tools[{index}]": tool for index, tool in enumerate(listed)}
    for name, source in (given if factory is None else given | {"environment_factory": factory}).items():
        if not callable(source) and not (isinstance(source, str) and all(source.rpartition(":"))):
            raise InputError(f"{name} is {shown(source)}. Give a function, FILE.py:NAME or MODULE:NAME.")
    return Sources(listed, factory)

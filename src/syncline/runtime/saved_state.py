"""What any checkpoint records beside its tensors, whether a run or a loop of one's own wrote it."""

from datetime import datetime
from typing import Any, Self

from pydantic import BaseModel, Field, ValidationError

from syncline.checkpoint.source import Source
from syncline.errors import InputError


class ModelIdentity(BaseModel):
    weights: str
    settings: dict[str, Any]
    code: str | None = None  # its own, if that runs
    tower: str = "frozen"
    processor: dict[str, Any] = {}  # as the config has it
    processor_files: str | None = None  # if it reads pictures
    # Only of a model that reads text. The others are given the policy's tokens.
    tokenizer: str | None = None
    chat_template: str | None = None
    end_tokens: list[int] | None = None


class Identity(BaseModel):
    """What makes a run the run that it is, by content and not by path."""

    models: dict[str, ModelIdentity]  # by config key
    reward_models: dict[str, ModelIdentity]  # by name
    rows: str = ""
    code: dict[str, list[str]] = {}  # by config key
    resolved: dict[str, Any] = {}  # the config keys that have several spellings of one value, such as `auto`
    load_from: str | None = None  # the weights that it started from


class Pins(BaseModel):
    """What a resume takes from its checkpoint, and not from the world as it is by then."""

    started: datetime  # chat templates are told that it is still this moment
    commits: dict[str, str] = {}  # by "CONFIG_KEY NAME@REVISION", as the config asked for it
    first_release: bool = False  # it began the run, whose rows and rewards' args are read as it read them


class SavedState(BaseModel):
    step: int = 0
    optimizer_steps: int = 0
    role_steps: dict[str, int] = {}  # the optimizer steps of the other models that train
    sampled_prompts: int = 0  # by `Runtime.sample`, whose noise follows from this
    config: dict[str, Any] = {}
    identity: Identity | None = None
    pins: Pins | None = None
    # The first release's, in place of `identity`.
    fingerprints: dict[str, str] = Field(default={}, exclude=True)

    @classmethod
    def of(cls, source: Source) -> Self:
        if source.run_state is None:
            raise InputError(f"{source.path} holds no run state. Load it with checkpoint.load_state=weights.")
        try:
            return cls.model_validate(source.run_state)
        except ValidationError as error:
            fault = error.errors()[0]
            raise InputError(
                f"{source.path}: its run state is not valid at {fault['loc']}: {fault['msg']}."
            ) from error

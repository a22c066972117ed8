"""The `rollout`, `driver` and `sync` sections."""

from typing import Annotated, Literal, Self
from urllib.parse import urlsplit

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from syncline.config.fields import Auto, Count, Dtype, Positive, Section, Text, Whole, listed

VLLM_LEAST_TEMPERATURE = 0.01  # it raises any lower one to this
VLLM_LACKS_LOGPROBS = (
    "vLLM can't give log-probs after rollout.temperature and before top_k and top_p. Use rollout.temperature=1, or "
    "top_k=0 and top_p=1, or rollout.engine=builtin, or on GPUs top_k with algorithm.replay_sampling_mask."
)
# Options of `vllm serve` that the run sets, and what to use in their place.
_VLLM_OWN_OPTIONS = {
    "--host": "rollout.vllm.urls",
    "--port": "rollout.vllm.urls",
    "--uds": "rollout.vllm.urls",
    "--api-key": "the variable VLLM_API_KEY",
    "--dtype": "rollout.dtype",
    "--data-parallel-size": "rollout.dp",
    "-dp": "rollout.dp",
    "--tensor-parallel-size": "rollout.tp",
    "-tp": "rollout.tp",
    "--pipeline-parallel-size": "rollout.pp",
    "-pp": "rollout.pp",
    "--kv-cache-memory-bytes": "rollout.kv_cache_mb",
    "--max-model-len": "data.max_length",
}


def _server_url(text: str) -> str:
    parts = urlsplit(text)
    has_host = parts.scheme in ("http", "https") and parts.hostname
    if not has_host or parts.port == 0 or set(text) & set("@?# "):
        raise ValueError("must be a server's address, such as http://127.0.0.1:8000")
    return text.rstrip("/")


def _as_words(value: object) -> object:
    words = value.split() if isinstance(value, str) else value
    if not isinstance(words, list | tuple):
        return words
    return [str(word) if type(word) in (int, float) else word for word in words]


class VllmConfig(Section):
    executable: Text = "vllm"
    """The program that the run starts for each replica. It may be in another environment."""
    args: Annotated[tuple[Text, ...], BeforeValidator(_as_words)] = ()
    """More arguments for `vllm serve`, such as `[--gpu-memory-utilization, 0.8]`."""
    urls: Annotated[tuple[Annotated[Text, AfterValidator(_server_url)], ...], BeforeValidator(listed)] = ()
    """Servers that are already running, one for each replica. With these, none is started."""
    weights_dir: Text | None = None
    """Where weights lie during a sync. By default shared memory, or with `urls` the run's `output_dir`."""

    @model_validator(mode="after")
    def _keys_agree(self) -> Self:
        if self.urls and (keys := self.changed("executable", "args")):
            raise ValueError(
                f"rollout.vllm.{keys[0]} has no effect with rollout.vllm.urls, as no server is started. Remove one."
            )
        if len(set(self.urls)) < len(self.urls):
            raise ValueError("rollout.vllm.urls names a server twice. Name each once.")
        for option in (word.partition("=")[0].replace("_", "-") for word in self.args):
            if option in _VLLM_OWN_OPTIONS:
                raise ValueError(
                    f"rollout.vllm.args has {option}, which is the run's to set. Use {_VLLM_OWN_OPTIONS[option]}."
                )
        return self


class RolloutConfig(Section):
    engine: Literal["builtin", "vllm"] = "builtin"
    """What samples. See [vLLM](vllm.md)."""
    vllm: VllmConfig = VllmConfig()
    """The servers of `engine: vllm`."""
    dp: Count | Auto = "auto"
    """Replicas. Colocated, `auto` is as many as fit the trainer's ranks; otherwise 1."""
    tp: Count = 1
    """Ranks that share each layer of a replica."""
    pp: Count = 1
    """Pipeline stages of a replica."""
    dtype: Dtype = "auto"
    """`auto` is the trainer's compute dtype."""
    kv_cache_mb: Positive | Auto = "auto"
    """The cap on each rank's KV cache."""
    max_completion_length: Count = 512
    """In tokens."""
    temperature: Positive = 1.0
    """Above 0. See [sampling](training.md#sampling)."""
    top_p: Annotated[Positive, Field(le=1)] = 1.0
    """Sample among the likeliest tokens that make up this much probability."""
    top_k: Whole = 0
    """Sample among this many tokens. 0 is off."""
    stop: Annotated[tuple[Text, ...], BeforeValidator(listed)] = ()
    """Strings that end a completion."""

    @property
    def cuts(self) -> bool:
        return bool(self.top_k or self.top_p < 1)

    @model_validator(mode="after")
    def _suits_the_engine(self) -> Self:
        if self.engine != "vllm":
            if self.changed("vllm"):
                raise ValueError(
                    "rollout.vllm has no effect without rollout.engine=vllm. Set that, or remove it."
                )
            return self
        if self.temperature < VLLM_LEAST_TEMPERATURE:
            raise ValueError(
                f"rollout.temperature={self.temperature:g} is too low for vLLM. Use {VLLM_LEAST_TEMPERATURE} or more."
            )
        if (urls := self.vllm.urls) and self.dp not in ("auto", len(urls)):
            raise ValueError(
                f"rollout.dp={self.dp}, but rollout.vllm.urls names {len(urls)} server(s). Remove it."
            )
        if urls and (keys := self.changed("tp", "pp", "kv_cache_mb")):
            raise ValueError(
                f"rollout.{keys[0]} has no effect with rollout.vllm.urls. Set it where the servers start instead."
            )
        return self


class DriverConfig(Section):
    mode: Literal["colocated", "disaggregated", "one_step_off", "async"] = "colocated"
    """Whether sampler and trainer share ranks, and whether they take turns."""
    max_staleness: Whole = 2
    """How many publishes old a sample may be when it is trained on. `async` only."""
    partial_rollout: bool = True
    """Publish in the middle of sequences. `async` only."""
    dynamic_sampling: bool = False
    """Replace groups whose scores are all equal."""
    max_draw_batches: Annotated[Count, Field(ge=2)] = 4
    """The most rows that dynamic sampling draws for one batch, in batches."""

    @model_validator(mode="after")
    def _no_idle_keys(self) -> Self:
        if self.mode != "async" and (keys := self.changed("max_staleness", "partial_rollout")):
            raise ValueError(
                f"driver.{keys[0]} has no effect with driver.mode={self.mode}. Remove it, or use async."
            )
        if not self.dynamic_sampling and self.changed("max_draw_batches"):
            raise ValueError("driver.max_draw_batches has no effect without driver.dynamic_sampling=true.")
        return self

    @property
    def staleness_bound(self) -> int:
        return {"async": self.max_staleness, "one_step_off": 1}.get(self.mode, 0)


class SyncConfig(Section):
    every: Count = 1
    """Batches that made a step, for each publish."""
    validate_: bool = Field(default=True, alias="validate")  # pydantic keeps the name `validate` for itself
    """[Check the sampler's weights](layouts.md#validation) at every sync."""
    bucket_mb: Positive = 64.0
    """The most that a rank sends, or receives, in one step of a sync. On a CPU, at most 32."""

"""The kinds of block that a tuned model's layers are made of, and how tp cuts each of their parts."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

# What a run of features stands for. In a DeltaNet, value heads take the place of query heads, and key heads of KV's.
Unit = Literal["query", "kv", "feature"]


class Cut(NamedTuple):
    """The runs that lie along one axis of a weight, in order. With none, every rank has all of it."""

    units: tuple[Unit, ...] = ()
    dim: int = 0


def rows(*units: Unit) -> Cut:
    return Cut(units, 0)


def columns(unit: Unit) -> Cut:
    """The block's last linear layer, whose outputs are summed over the ranks."""
    return Cut((unit,), 1)


WHOLE = Cut()


@dataclass(frozen=True)
class Block:
    kind: Literal["attention", "latent", "delta", "convolution", "mlp"]
    # Its linear layers, norms, convolutions and parameters, by name. A config may leave some out.
    parts: Mapping[str, Cut]
    fused: tuple[str, ...] = ()  # linear layers with one input, in the order in which they are called
    idle: tuple[str, ...] = field(default=(), kw_only=True)  # modules that hold no tensor

    def having(self, **parts: Cut) -> "Block":
        return replace(self, parts={**self.parts, **parts})


@dataclass(frozen=True)
class Mixture:
    """A layer's experts and their router."""

    # How the files hold the experts: a tensor for each matrix of each, or stacked. gpt-oss's are `clamped`.
    form: Literal["apart", "stacked", "clamped"] = "apart"
    experts: str = "mlp.experts"
    router: str = "mlp.gate"
    router_parts: tuple[str, ...] = ()  # beside its weight and bias
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # in files that hold them apart
    mlp_in_files: str = "mlp"
    per_token: str = "num_experts_per_tok"  # the config's key
    has_balance_loss: bool = True  # in transformers
    weighting: Literal["softmax", "sigmoid", "scaled"] = "softmax"  # of the chosen experts: see routing.py


_QKV = {"q_proj": rows("query"), "k_proj": rows("kv"), "v_proj": rows("kv")}

ATTENTION = Block("attention", {**_QKV, "o_proj": columns("query")}, tuple(_QKV))
HEAD_NORM_ATTENTION = ATTENTION.having(q_norm=WHOLE, k_norm=WHOLE)
WIDE_NORM_ATTENTION = ATTENTION.having(q_norm=rows("query"), k_norm=rows("kv"))  # over all heads at once
FUSED_ATTENTION = Block("attention", {"qkv_proj": rows("query", "kv", "kv"), "o_proj": columns("query")})
LATENT_ATTENTION = Block(
    "latent",
    dict.fromkeys(["q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm"], WHOLE)
    | dict.fromkeys(["q_proj", "q_b_proj", "kv_b_proj"], rows("query"))
    | {"o_proj": columns("query")},
    ("q_proj", "q_a_proj", "kv_a_proj_with_mqa"),
)
GATED_DELTA_NET = Block(
    "delta",
    dict.fromkeys(["in_proj_qkv", "conv1d"], rows("kv", "kv", "query"))
    | dict.fromkeys(["in_proj_z", "in_proj_b", "in_proj_a", "A_log", "dt_bias"], rows("query"))
    | {"norm": WHOLE, "out_proj": columns("query")},
    ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"),
)
SHORT_CONVOLUTION = Block(
    "convolution",
    {
        "in_proj": rows("feature", "feature", "feature"),
        "conv": rows("feature"),
        "out_proj": columns("feature"),
    },
)


def fused_mlp(gate_up: str, down: str, activation: str) -> Block:
    return Block("mlp", {gate_up: rows("feature", "feature"), down: columns("feature")}, idle=(activation,))


def gated_mlp(gate: str, up: str, down: str) -> Block:
    parts = {gate: rows("feature"), up: rows("feature"), down: columns("feature")}
    return Block("mlp", parts, (gate, up), idle=("act_fn",))


MLP = gated_mlp("gate_proj", "up_proj", "down_proj")

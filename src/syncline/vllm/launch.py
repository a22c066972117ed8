"""The servers that a run starts: their command, their environment and their devices."""

import inspect
import json
import math
import os
import shutil
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import psutil
import torch
import yaml

from syncline.config.secrets import remember
from syncline.errors import InputError
from syncline.models.paths import routes_tokens
from syncline.processes import triton_cache
from syncline.processes.command import Command
from syncline.rollout.base import MB
from syncline.shards.box import dtype_name
from syncline.stopping import STOP_SIGNALS
from syncline.vllm.server import Server
from syncline.vllm.settings import VllmSettings
from syncline.vllm.support import PLAIN_EXPERTS, REPORT_EXPERTS, REPORT_KEPT, wanted_modes

_SOCKET = "vllm.sock"
# A socket's path has 107 bytes at most (103 on macOS), and vLLM names its other sockets with 36.
_MAX_TEMP_BYTES = 103 - len("/syncline-12345678/") - 36
_SWITCHES = {
    "VLLM_SERVER_DEV_MODE": "1",  # the control routes
    "VLLM_HOST_IP": "127.0.0.1",  # or it probes a public address to learn its own
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
}
_CPU_BLOCK_TOKENS = 128
# Run by each of the server's Pythons as it starts, and followed by the one that it hides. In some versions of
# Python, starting the resource tracker unblocks SIGINT and SIGTERM, on which vLLM shuts down.
_SITECUSTOMIZE = f"""\
import importlib.machinery, importlib.util, multiprocessing.resource_tracker, os, signal, sys

signal.pthread_sigmask(signal.SIG_BLOCK, {list(map(int, STOP_SIGNALS))})
multiprocessing.resource_tracker._HAVE_SIGMASK = False
others = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
if hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", others):
    hidden.loader.exec_module(importlib.util.module_from_spec(hidden))
"""
_OWN_TRITON_CACHE = f"{inspect.getsource(triton_cache)}\nclaim_triton_cache('vllm-')\n"


def open_servers(settings: VllmSettings, stack: ExitStack) -> list[Server]:
    """One for each replica, which may not be up yet. They close with `stack`."""
    urls, timeout_s = settings.rollout.vllm.urls, settings.timeout_s
    if urls:
        return [stack.enter_context(closing(Server(url, timeout_s))) for url in urls]
    return [
        stack.enter_context(closing(_start(settings, replica)))
        for replica in range(settings.sampler.layout.dp)
    ]


def _start(settings: VllmSettings, replica: int) -> Server:
    remember(list(settings.rollout.vllm.args))  # vLLM prints its arguments
    environment = serve_environment(settings, replica)
    folder = _socket_folder()
    try:
        command = serve_command(settings, folder / _SOCKET)
        (folder / "sitecustomize.py").write_text(_OWN_TRITON_CACHE + _SITECUSTOMIZE)
        paths = os.pathsep.join(filter(None, [str(folder), environment.get("PYTHONPATH")]))
        environment |= {"VLLM_RPC_BASE_PATH": str(folder), "TMPDIR": str(folder), "PYTHONPATH": paths}
        process = Command(folder, command, environment)
    except BaseException:
        shutil.rmtree(folder)
        raise
    return Server(folder / _SOCKET, settings.timeout_s, process)


def _socket_folder() -> Path:
    """Only this user can enter it, and so reach the server's control routes, which ask for no key."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_BYTES
    return Path(tempfile.mkdtemp(prefix="syncline-", dir=None if is_short else "/tmp"))


def serve_command(settings: VllmSettings, socket_path: Path) -> list[str]:
    rollout, replays = settings.rollout, settings.sampler.replays
    max_length = settings.max_length
    options = {
        "uds": socket_path,
        "dtype": dtype_name(settings.sampler.dtype),
        "tensor-parallel-size": rollout.tp,
        "pipeline-parallel-size": rollout.pp,
        "max-model-len": max_length,
        "logprobs-mode": wanted_modes(settings, replays.mask)[0],
        "generation-config": "vllm",  # not the model's own sampling defaults
    }
    switches = ["--enable-scale-out", "--disable-uvicorn-access-log"]
    switches += [REPORT_KEPT] * replays.mask + [REPORT_EXPERTS] * replays.routing
    if settings.device_type == "cpu":
        options["kv-cache-memory-bytes"] = _cpu_cache_bytes(settings, max_length)
        switches.append("--enforce-eager")
    if rollout.kv_cache_mb != "auto":
        options["kv-cache-memory-bytes"] = math.ceil(rollout.kv_cache_mb * MB)
    if settings.memory_share is not None:
        options["gpu-memory-utilization"] = settings.memory_share
        options["sleep-preserve-parameter-names"] = "draft.*"  # no sync brings back a speculator's weights
        switches.append("--enable-sleep-mode")
    if routes_tokens(settings.sampler.spec):
        options["moe-backend"] = PLAIN_EXPERTS
    words = [word for name, value in options.items() for word in (f"--{name}", str(value))]
    return [
        _executable(settings),
        "serve",
        str(settings.model_folder or settings.sampler.spec.weights_folder),
        *words,
        *switches,
        *(
            rollout.vllm.args
            if settings.sampler.dtype == torch.float32
            else _with_float32_head(rollout.vllm.args)
        ),
    ]


def _with_float32_head(args: Sequence[str]) -> list[str]:
    """The trainer's logits are float32. vLLM joins dotted overrides, but lets them replace a JSON object of others."""
    args = [*_overrides_in_file(args), *args]
    is_dotted = any(word.replace("_", "-").startswith("--hf-overrides.") for word in args)
    for index, word in reversed(list(enumerate(args))):
        option, equals, value = word.partition("=")
        if option.replace("_", "-") == "--hf-overrides" and not is_dotted:
            with suppress(IndexError, ValueError, TypeError):  # vLLM says what is wrong with it
                overrides = {"head_dtype": "float32"} | json.loads(value if equals else args[index + 1])
                return [*args[:index], option, json.dumps(overrides), *args[index + (1 if equals else 2) :]]
    return ["--hf-overrides.head_dtype", "float32", *args]


def _overrides_in_file(args: Sequence[str]) -> list[str]:
    """Those of a --config file, which any on the command line would replace."""
    with suppress(AttributeError, IndexError, OSError, TypeError, ValueError, yaml.YAMLError):
        for key, value in yaml.safe_load(Path(args[args.index("--config") + 1]).read_text()).items():
            if key.replace("_", "-") == "hf-overrides":
                return ["--hf-overrides", value if isinstance(value, str) else json.dumps(value)]
    return []


def serve_environment(settings: VllmSettings, replica: int) -> dict[str, str]:
    # vLLM runs the tools of its own environment, such as ninja, which needn't have been activated.
    path = os.pathsep.join([os.path.dirname(_executable(settings)), os.getenv("PATH", os.defpath)])
    environment = {**os.environ, **_SWITCHES, "PATH": path}
    if settings.device_type == "cuda":
        return environment | {"CUDA_VISIBLE_DEVICES": ",".join(_gpus(settings, replica))}
    sharers = settings.sampler.layout.ranks + settings.trainer_ranks * settings.overlaps
    defaults = {
        "VLLM_TARGET_DEVICE": "cpu",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",  # or every replica would bind the same cores
        "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // sharers)),
    }
    return defaults | environment


def _executable(settings: VllmSettings) -> str:
    name = settings.rollout.vllm.executable
    if (found := shutil.which(name)) is None:
        raise InputError(
            f"rollout.vllm.executable={name} is not a program that can be run. Install vLLM in an environment "
            "of its own and give the path of its bin/vllm, or name running servers in rollout.vllm.urls."
        )
    return os.path.abspath(found)


def _gpus(settings: VllmSettings, replica: int) -> list[str]:
    """The trainer has the first ones, and servers that sleep share those."""
    count, layout = torch.cuda.device_count(), settings.sampler.layout
    size, first = layout.tp * layout.pp, 0 if settings.sampler.sleeps else settings.trainer_ranks
    if count < first + layout.ranks:
        raise InputError(
            f"The trainer needs {settings.trainer_ranks} GPU(s) and vLLM {layout.ranks}{' more' * bool(first)}, but "
            f"this machine shows {count}. Use smaller layouts, rollout.vllm.urls, or rollout.engine=builtin."
        )
    visible = os.getenv("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else [str(index) for index in range(count)]
    return names[first + replica * size :][:size]


def _cpu_cache_bytes(settings: VllmSettings, max_length: int) -> int:
    """Left alone, vLLM takes most of the machine's memory, and it fills all that it takes."""
    model = settings.sampler.spec.config
    token_bytes = 2 * model.num_hidden_layers * model.num_key_value_heads * settings.sampler.spec.head_dim
    sequence_bytes = (max_length + 2 * _CPU_BLOCK_TOKENS) * token_bytes * settings.sampler.dtype.itemsize
    room = psutil.virtual_memory().total // 16 // settings.sampler.layout.ranks
    return max(sequence_bytes, min(settings.most_samples * sequence_bytes, room))

"""A stand-in for a vLLM server, on stock transformers, with the habits of the real one that matter here:
a load keeps the prefix cache, a reset fails while requests run, log-probs come before temperature, a sleep destroys
the weights, the last waking resumes, and only one back end keeps experts as they were loaded."""

import copy
import hashlib
import io
import json
import re
import socket
import threading
from base64 import b64encode
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

GENERATE, LOAD = "/inference/v1/generate", "/collective_rpc"
HANG_UP = object()
_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(\w+)\.weight")
_FUSED = {f"{part}_proj": "qkv_proj" for part in "qkv"} | dict.fromkeys(
    ["gate_proj", "up_proj"], "gate_up_proj"
)
_STACKS = {"gate_up_proj": "w13_weight", "down_proj": "w2_weight"}


class MockVllm:
    """`faults[route]` lists what to do with the next calls in place of serving them: a status, an answer,
    HANG_UP, None to serve that one after all, or a function that gives one of those."""

    def __init__(
        self, folder, tp=1, moe_backend="auto", expert_parallel=False, reports_experts=False, **settings
    ):
        self.tp, self.moe_backend, self.expert_parallel = tp, moe_backend, expert_parallel
        self.can_sleep, self.head_dtype, self.reports_experts = False, None, reports_experts
        self.settings = {
            "dtype": "torch.float32",
            "logprobs_mode": "raw_logprobs",
            "max_model_len": 512,
            "quantization": None,
            "return_sampling_mask": False,
        } | settings
        self.calls, self.faults = [], defaultdict(list)
        self.holds = lambda position, label: False  # whether a sequence waits before this token
        self._turn = threading.Condition()
        self._connections = set()
        self._open(folder)
        self._listen(0)

    def _open(self, folder):
        dtype = getattr(torch, self.settings["dtype"].removeprefix("torch."))
        self.model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, output_loading_info=True, experts_implementation="eager"
        )
        assert not loading["missing_keys"]
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        if self.head_dtype == "float32":
            head = self.model.lm_head
            head.forward = lambda hidden: F.linear(hidden.float(), head.weight.float())
        self.label, self.paused, self.asleep = "default", False, set()
        self._prefixes, self._running = {}, {}

    def _start(self, arguments):
        """As the program does, for which `relay.py` stands."""
        options = dict(pairwise(arguments))
        self.settings |= {"dtype": f"torch.{options['--dtype']}", "logprobs_mode": options["--logprobs-mode"]}
        self.tp, self.moe_backend = (
            int(options["--tensor-parallel-size"]),
            options.get("--moe-backend", "auto"),
        )
        self.can_sleep, self.head_dtype = (
            "--enable-sleep-mode" in options,
            options.get("--hf-overrides.head_dtype"),
        )
        self.settings["return_sampling_mask"] = "--return-sampling-mask" in arguments
        self.reports_experts = "--enable-return-routed-experts" in arguments
        with self._turn:
            self._open(options["serve"])
            self._turn.notify_all()
        return {}

    def _listen(self, port):
        self._http = _Listener(("127.0.0.1", port), _Handler)
        self._http.mock, self.port = self, self._http.server_port
        self.url = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def die(self):
        self._http.shutdown()
        self._http.server_close()
        for connection in list(self._connections):
            with suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)
        with self._turn:
            self._running.clear()
            self._turn.notify_all()

    def restart(self):
        self.die()
        threading.Timer(0.3, self._come_back).start()

    def _come_back(self):
        """As a new process would, with none of the trainer's weights."""
        with self._turn, torch.no_grad():
            self.label, self.paused = "default", False
            self.model.lm_head.weight.mul_(2)
        self._listen(self.port)

    def routes(self):
        return [route for route, _ in self.calls]

    def answer(self, route, query, body):
        if route == "/start":
            return self._start(body)
        if route != "/health":
            self.calls.append((route, body))
        with self._turn:
            fault = self.faults[route].pop(0) if self.faults[route] else None
        if (fault := fault() if callable(fault) else fault) is not None:
            return fault
        if route == GENERATE:
            return self._generate(body["token_ids"], body["sampling_params"])
        if route == "/health":
            return {}
        with self._turn:
            self._turn.notify_all()
            return self._control(route, query, body)

    def _control(self, route, query, body):
        if route == "/server_info":
            parallel = {
                "tensor_parallel_size": self.tp,
                "data_parallel_size": 1,
                "enable_expert_parallel": self.expert_parallel,
            }
            config = {"model_config": self.settings, "parallel_config": parallel}
            config["aux_output_config"] = {"enable_return_routed_experts": self.reports_experts}
            return {"vllm_config": config | {"kernel_config": {"moe_backend": self.moe_backend}}}
        if route in ("/pause", "/resume"):
            assert route == "/resume" or query["mode"] == "keep"
            self.paused = route == "/pause"
        elif route == LOAD:
            assert self.paused and body["method"] == "reload_weights"
            for file in Path(body["kwargs"]["weights_path"]).glob("*.safetensors"):
                self._load(load_file(file))
        elif route == "/sleep":
            self._sleep(query)
        elif route == "/wake_up":
            if query["tags"] in self.asleep:
                self.asleep.remove(query["tags"])
            self.paused = bool(self.asleep)
        elif route == "/reset_prefix_cache":
            if self._running and query.get("reset_running_requests") != "true":
                return {"success": False}
            self._prefixes, self._running = {}, dict.fromkeys(self._running)
        elif route == "/weight_checker":
            return {"checksums": self._checksums()}
        elif route == "/update_weight_version":
            self.label = body["new_version"]
        else:
            return 404
        return {"success": True}

    @torch.no_grad()
    def _sleep(self, query):
        assert query == {"level": "2", "mode": "keep"}
        self.paused, self.asleep = True, {"weights", "kv_cache"}
        self._prefixes, self._running = {}, dict.fromkeys(self._running)
        if self.can_sleep:  # otherwise it frees nothing, and says the same
            for tensor in self.model.parameters():
                tensor.fill_(torch.nan)

    def _parameters(self):
        assert "weights" not in self.asleep, "an illegal memory access"
        moe = ".block_sparse_moe." if self.model.config.model_type == "mixtral" else ".mlp."
        return {name.replace(".mlp.", moe): tensor.data for name, tensor in self.model.named_parameters()}

    def _load(self, tensors):
        """It fails on a name or a shape that it doesn't have, but not on one that the files lack."""
        live = self._parameters()
        for name, tensor in tensors.items():
            if not (expert := _EXPERT.fullmatch(name)):
                target = live[name]
            elif expert[3] in ("down_proj", "w2"):
                target = live[f"{expert[1]}.down_proj"][int(expert[2])]
            else:
                target = live[f"{expert[1]}.gate_up_proj"][int(expert[2])].chunk(2)[
                    expert[3] in ("up_proj", "w3")
                ]
            assert target.shape == tensor.shape
            target.copy_(tensor)

    def _checksums(self):
        """As vLLM's Llama, Qwen3-MoE and Mixtral hold their parameters."""
        named, config, found = self._parameters(), self.model.config, {}
        for rank in range(self.tp):
            fused = defaultdict(list)
            for name, tensor in named.items():
                module, _, last = name.rpartition(".")
                layer = module.split(".")[-1]
                if layer == "experts":
                    is_down = last == "down_proj"
                    tensor = (
                        tensor.chunk(self.tp, 2)[rank]
                        if is_down
                        else tensor.unflatten(1, (2, -1)).chunk(self.tp, 2)[rank]
                    )
                    is_plain = self.moe_backend == "triton"
                    fused[f"{module}.routed_experts.{_STACKS[last]}"].append(
                        tensor if is_plain else tensor.mT
                    )
                    continue
                if layer in ("k_proj", "v_proj") and self.tp > config.num_key_value_heads:
                    heads = tensor.unflatten(0, (config.num_key_value_heads, -1))
                    tensor = heads.repeat_interleave(self.tp // len(heads), 0).flatten(0, 1)
                if layer in ("embed_tokens", "lm_head"):
                    tensor = F.pad(tensor, (0, 0, 0, -len(tensor) % 64))
                if "norm" not in layer and layer != "gate":
                    tensor = tensor.chunk(self.tp, int(layer in ("o_proj", "down_proj")))[rank]
                whole = _FUSED.get(layer)
                fused[name.replace(layer, whole) if whole else name].append(tensor.detach())
            for name, parts in fused.items():
                found[f"dp0:pp0:pcp0:tp{rank}:{name}"] = hashlib.sha256(
                    torch.cat(parts).contiguous().view(torch.uint8).numpy()
                ).hexdigest()
        return found

    @torch.no_grad()
    def _generate(self, prompt, wanted):
        assert wanted["n"] == 1 and 0 <= wanted["seed"] < 2**63 and wanted["flat_logprobs"]
        sequence_id, generator = object(), torch.Generator().manual_seed(wanted["seed"])
        tokens, logprobs, labels, kept, reason = [], [], [], [], "length"
        if self.settings["return_sampling_mask"]:
            assert self.settings["logprobs_mode"] == "processed_logprobs"
            assert wanted["top_k"] > 0 and wanted["temperature"] > 0
        with self._turn:
            self._running[sequence_id] = None
        while len(tokens) < wanted["max_tokens"] and reason == "length":
            with self._turn:
                self._turn.wait_for(
                    lambda: (
                        sequence_id not in self._running
                        or not (self.paused or self.holds(len(tokens), self.label))
                    )
                )
                if sequence_id not in self._running:
                    return HANG_UP
                logits = self._next_logits(sequence_id, prompt, tokens)
                labels.append(self.label)
            scaled = logits / (wanted["temperature"] or 1)
            if wanted["top_k"]:
                scaled = scaled.masked_fill(scaled < scaled.topk(wanted["top_k"]).values[-1], -torch.inf)
            drawn = torch.multinomial(scaled.softmax(0), 1, generator=generator)
            tokens.append(int(drawn if wanted["temperature"] else logits.argmax()))
            kept.append(scaled.isfinite().nonzero()[:, 0].tolist())
            shown = logits if self.settings["logprobs_mode"] == "raw_logprobs" else scaled
            logprobs.append({"logprob": shown.log_softmax(0)[tokens[-1]].item()})
            if tokens[-1] in wanted["stop_token_ids"] or any(
                text in self.tokenizer.decode(tokens) for text in wanted["stop"]
            ):
                reason = "stop"
        with self._turn:
            self._running.pop(sequence_id, None)
        starts = [i for i, label in enumerate(labels) if not i or label != labels[i - 1]]
        spans = [
            {"version": labels[start], "start": start, "end": end}
            for start, end in zip(starts, [*starts[1:], len(labels)], strict=True)
        ]
        choice = {"token_ids": tokens, "logprobs": {"content": logprobs}, "weight_versions": spans}
        choice["sampling_mask"] = kept if self.settings["return_sampling_mask"] else None
        if self.reports_experts:
            choice["routed_experts"] = self._experts(
                prompt + tokens[:-1], wanted["routed_experts_prompt_start"]
            )
        return {"choices": [choice | {"finish_reason": reason}]}

    def _experts(self, token_ids, start):
        """With zeros for the layers that have none."""
        layers, count = self.model.model.layers, self.model.config.num_experts_per_tok
        with self._turn:
            logits = iter(self.model(torch.tensor([token_ids]), output_router_logits=True).router_logits)
        rows = np.zeros((len(token_ids), len(layers), count), np.uint8)
        for index, layer in enumerate(layers):
            if hasattr(layer.mlp, "experts"):
                rows[:, index] = next(logits).topk(count).indices
        np.save(file := io.BytesIO(), rows[start:])
        return b64encode(file.getvalue()).decode()

    def _next_logits(self, sequence_id, prompt, tokens):
        assert not self.asleep, "an illegal memory access"
        if not tokens:
            if tuple(prompt) not in self._prefixes:
                self._prefixes[tuple(prompt)] = self.model(torch.tensor([prompt[:-1]])).past_key_values
            self._running[sequence_id] = copy.deepcopy(self._prefixes[tuple(prompt)])
        past, sequence = self._running[sequence_id], prompt + tokens
        output = self.model(torch.tensor([sequence if past is None else sequence[-1:]]), past_key_values=past)
        self._running[sequence_id] = output.past_key_values
        return output.logits[0, -1].float()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 256

    def handle_error(self, request, client_address):
        pass  # clients hang up


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        mock, url = self.server.mock, urlsplit(self.path)
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        mock.authorization = self.headers["Authorization"]
        mock._connections.add(self.connection)
        try:
            answer = mock.answer(url.path, dict(parse_qsl(url.query)), body)
        except Exception as error:
            answer, status = {"error": {"message": repr(error)}}, 500
        else:
            answer, status = (
                ({"error": {"message": "planted"}}, answer) if type(answer) is int else (answer, 200)
            )
        finally:
            mock._connections.discard(self.connection)
        if answer is not HANG_UP:
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass

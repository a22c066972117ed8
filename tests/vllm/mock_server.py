"""A stand-in for a vLLM server, on stock transformers, with the habits of the real one that matter here:
a load keeps the prefix cache, a reset fails while requests run, and log-probs come before temperature."""

import copy
import hashlib
import json
import socket
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file

GENERATE, LOAD = "/inference/v1/generate", "/collective_rpc"
HANG_UP = object()


class MockVllm:
    """`faults[route]` lists what to do with the next calls in place of serving them: a status, an answer,
    HANG_UP, None to serve that one after all, or a function that gives one of those."""

    def __init__(self, folder, tp=1, **settings):
        self.model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self.tp, self.label, self.paused = tp, "default", False
        self.settings = {
            "dtype": "torch.float32",
            "logprobs_mode": "raw_logprobs",
            "max_model_len": 512,
            "quantization": None,
        } | settings
        self.calls, self.faults = [], defaultdict(list)
        self.holds = lambda position, label: False  # whether a sequence waits before this token
        self._prefixes, self._running = {}, {}
        self._turn = threading.Condition()
        self._connections = set()
        self._listen(0)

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
            parallel = {"tensor_parallel_size": self.tp}
            return {"vllm_config": {"model_config": self.settings, "parallel_config": parallel}}
        if route in ("/pause", "/resume"):
            assert route == "/resume" or query["mode"] == "keep"
            self.paused = route == "/pause"
        elif route == LOAD:
            assert self.paused and body["method"] == "reload_weights"
            for file in Path(body["kwargs"]["weights_path"]).glob("*.safetensors"):
                self.model.load_state_dict(load_file(file), strict=False)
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

    def _checksums(self):
        """As vLLM's Llama holds its parameters."""
        named, config, found = dict(self.model.named_parameters()), self.model.config, {}
        for rank in range(self.tp):
            fused = defaultdict(list)
            for name, tensor in named.items():
                layer = name.split(".")[-2]
                if layer in ("k_proj", "v_proj") and self.tp > config.num_key_value_heads:
                    heads = tensor.unflatten(0, (config.num_key_value_heads, -1))
                    tensor = heads.repeat_interleave(self.tp // len(heads), 0).flatten(0, 1)
                if layer in ("embed_tokens", "lm_head"):
                    tensor = F.pad(tensor, (0, 0, 0, -len(tensor) % 64))
                if "norm" not in layer:
                    tensor = tensor.chunk(self.tp, int(layer in ("o_proj", "down_proj")))[rank]
                whole = {"q": "qkv", "k": "qkv", "v": "qkv", "gate": "gate_up", "up": "gate_up"}.get(
                    layer[:-5]
                )
                fused[name.replace(layer, f"{whole}_proj") if whole else name].append(tensor.detach())
            for name, parts in fused.items():
                found[f"dp0:pp0:pcp0:tp{rank}:{name}"] = hashlib.sha256(torch.cat(parts).numpy()).hexdigest()
        return found

    @torch.no_grad()
    def _generate(self, prompt, wanted):
        assert wanted["n"] == 1 and 0 <= wanted["seed"] < 2**63
        sequence_id, generator = object(), torch.Generator().manual_seed(wanted["seed"])
        tokens, logprobs, labels, reason = [], [], [], "length"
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
        return {"choices": [choice | {"finish_reason": reason}]}

    def _next_logits(self, sequence_id, prompt, tokens):
        if not tokens:
            if tuple(prompt) not in self._prefixes:
                self._prefixes[tuple(prompt)] = self.model(torch.tensor([prompt[:-1]])).past_key_values
            self._running[sequence_id] = copy.deepcopy(self._prefixes[tuple(prompt)])
        past, sequence = self._running[sequence_id], prompt + tokens
        output = self.model(torch.tensor([sequence if past is None else sequence[-1:]]), past_key_values=past)
        self._running[sequence_id] = output.past_key_values
        return output.logits[0, -1]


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

"""Against a real vLLM, with SmolLM2. These take minutes, and need `vllm` on the path or in $SYNCLINE_TEST_VLLM."""

import json
import os
import shutil
import signal
import socket
import threading
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest

import syncline
from syncline.config.load import load_config
from syncline.errors import RunError
from syncline.sampling import Request, Sampling, generate
from syncline.stopping import STOP_SIGNALS
from syncline.vllm.launch import open_servers
from syncline.vllm.server import Server
from tests import tiny
from tests.command import syncline as command
from tests.recipes.runs import wait_until
from tests.runtime.tokens import ADDING
from tests.vllm.relay import relay
from tests.vllm.settings import as_on_a_shared_gpu, settings_of
from tests.vllm.test_experts import OWN

VLLM = shutil.which(os.getenv("SYNCLINE_TEST_VLLM", "vllm"))
QUICKSTART = Path(__file__).parents[2] / "examples/quickstart.yaml"
GAP = "sampling/sampling_logp_difference/max"
ON_CPU = ["device=cpu", "rollout.engine=vllm", "driver.mode=disaggregated", "log.samples_per_step=all"]
COUNTING = ", ".join(map(str, range(1, 40))) + ","  # which the model goes on with for long
# The least that it takes.
HEADS_OF_32 = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
STARTED = [*ON_CPU, f"rollout.vllm.executable={VLLM}"]

pytestmark = pytest.mark.skipif(
    VLLM is None, reason="no vLLM: put a CPU build's `vllm` on the path, or name it in SYNCLINE_TEST_VLLM"
)


def vllm_processes():
    """The server that this process's runs have started, and then its helpers."""
    [server, *_] = [each for each in psutil.Process().children(recursive=True) if "serve" in each.cmdline()]
    return [server, *server.children(recursive=True)]


def test_the_quick_start_reaches_85_percent_though_its_server_is_killed(tmp_path, monkeypatch, caplog):
    run = load_config(QUICKSTART, [*STARTED, f"output_dir={tmp_path}"])
    sync, seen = syncline.Runtime.sync, []

    def watched(runtime, version):
        moved = sync(runtime, version)
        seen.extend(vllm_processes())
        if version == 2 and "restart" not in caplog.text:
            vllm_processes()[0].send_signal(signal.SIGKILL)
        return moved

    monkeypatch.setattr(syncline.Runtime, "sync", watched)
    metrics = syncline.train(run)
    assert "was ended by signal 9" in caplog.text and "Starting vLLM again (restart 1 of 2)" in caplog.text
    assert metrics["eval/reward"] >= 0.85
    gaps = [line[GAP] for line in tiny.step_metrics(run)]
    assert len(gaps) == 20 and 0 < max(gaps) < 1e-3
    assert not [each for each in seen if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


@pytest.fixture(scope="module")
def url():
    with ExitStack() as stack:
        (server,) = open_servers(settings_of(load_config(QUICKSTART, STARTED)), stack)
        server.wait_until_up(is_restart=False)
        # Servers that a user names have a URL.
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        target = (socket.AF_UNIX, server.name.split()[-1])
        threading.Thread(target=relay, args=(listener, *target), daemon=True).start()
        for process in vllm_processes():  # which must change nothing
            for number in STOP_SIGNALS:
                process.send_signal(number)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"


@pytest.fixture
def long_prompts(url, tmp_path):
    """The same rows at every step, each longer than a block of vLLM's prefix cache."""
    story = "The old keeper climbed the stairs of the lighthouse, lit the lamp and watched the sea. " * 7
    rows = [{"prompt": [{"role": "user", "content": f"{story}{ask}"}]} for ask in ("Go on.", "And then?")]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    keys = [f"rollout.vllm.urls={url}", f"output_dir={tmp_path}/run", f"rewards=[{tiny.REWARDS}:letters]"]
    keys += [f"data.train={tmp_path}/rows.jsonl", "data.eval=null", "max_steps=3", "batch_size=2"]
    keys += ["algorithm.num_generations=4", "rollout.max_completion_length=8"]
    return lambda *overrides: load_config(QUICKSTART, [*ON_CPU, *keys, *overrides])


def skip_after_the_first_sync(monkeypatch, *skipped):
    call, resumed = Server.call, []

    def skipping(server, route, *arguments, **options):
        if route == "/resume":
            resumed.append(route)
        if resumed and route.partition("?")[0] in skipped:
            return {"success": True}
        return call(server, route.replace("clear_cache=true", "clear_cache=false"), *arguments, **options)

    monkeypatch.setattr(Server, "call", skipping)


def test_logprobs_match_after_each_sync_on_long_prompts(long_prompts):
    # top_p needs a server with the other kind of log-probs.
    run = long_prompts("rollout.stop=[' the']", "rollout.top_p=0.95", "rollout.vllm.urls=[]", *STARTED)
    syncline.train(run)
    samples = tiny.read_log(run, "samples")
    assert min(len(line["prompt_ids"]) for line in samples) > 128
    assert [0 < line[GAP] < 1e-3 for line in tiny.step_metrics(run)] == [True] * 3
    stopped = [line for line in samples if " the" in line["completion"]]
    assert stopped and all(line["completion"].count(" the") == 1 for line in stopped)
    assert all(line["finish_reason"] == "stop" for line in stopped)


@pytest.mark.parametrize(
    ("route", "message"),
    [("/collective_rpc", "holds other weights"), ("/reset_prefix_cache", "log-probs differ")],
)
def test_a_skipped_load_and_a_stale_cache_are_caught(long_prompts, monkeypatch, route, message):
    skip_after_the_first_sync(monkeypatch, route)
    with pytest.raises(RunError, match=message):
        syncline.train(long_prompts())


def test_a_lora_trains_and_a_skipped_load_is_caught(long_prompts, monkeypatch, tmp_path):
    keys = ["lora.rank=8", "optimizer.learning_rate=1e-3"]
    syncline.train(run := long_prompts(*keys))
    assert [0 < line[GAP] < 1e-3 for line in tiny.step_metrics(run)] == [True] * 3
    skip_after_the_first_sync(monkeypatch, "/collective_rpc")
    with pytest.raises(RunError, match="holds other weights .* 120 of 182"):
        syncline.train(long_prompts(*keys, f"output_dir={tmp_path}/skipped"))


def test_a_server_sleeps_and_wakes_with_new_tokens_and_a_head_of_its_own(run_config, tiny_model, monkeypatch):
    """A CPU build frees nothing, and refuses the switch for that, but its scheduler sleeps as on a GPU."""
    as_on_a_shared_gpu(monkeypatch)
    monkeypatch.setattr("syncline.runtime.workers.memory_share", lambda *_: None)
    keys = [
        f"model={tiny_model(**HEADS_OF_32)}",
        *STARTED,
        "driver.mode=colocated",
        "sync.every=2",
        "dtype=bfloat16",
    ]
    syncline.train(run := run_config("run", *keys, "lora.modules_to_save=[lm_head]", *ADDING))
    assert [0 < line[GAP.replace("max", "mean")] < 0.05 for line in tiny.step_metrics(run)[::2]] == [True] * 2


@pytest.mark.parametrize("family", OWN)
def test_experts_have_the_checksums_that_we_expect(run_config, tiny_model, monkeypatch, family):
    """After a load, a CPU build holds them as the Triton back end does, though its kernel reads them otherwise."""
    monkeypatch.setattr("syncline.runtime.workers.require_support", lambda settings: None)
    monkeypatch.setattr("syncline.vllm.launch.PLAIN_EXPERTS", "auto")
    monkeypatch.setattr("syncline.vllm.server_settings.PLAIN_EXPERTS", "auto")
    sizes = OWN[family] | {"intermediate_size": 128, "moe_intermediate_size": 128, "num_experts_per_tok": 2}
    run = run_config("run", f"model={tiny_model(family, **HEADS_OF_32, **sizes)}", *STARTED, "rollout.tp=2")
    with syncline.Runtime(run) as runtime:
        runtime.sync(0)
        with pytest.raises(RunError, match="log-probs differ"):
            runtime.sample(["Hello"])


def test_check_agrees_with_the_built_in_engine(long_prompts):
    assert command("check", long_prompts()).status == 0


def test_a_sequence_goes_on_across_a_sync_with_each_versions_logprobs(long_prompts):

    def nudge(worker, factor):
        for shard in worker.trainers["policy"].weights:
            shard.tensor.data.mul_(factor)

    with syncline.Runtime(long_prompts()) as runtime:
        prompt = runtime.tokenizer.encode(COUNTING)
        runtime.sync(0)
        runtime.workers.trainers.call(nudge, 1.02)
        runtime.submit({"long": Request(prompt, 160, 0, Sampling(0))})
        generate(runtime, [Request(prompt, 4, 0, Sampling(0))])  # by its end, the other has tokens too
        runtime.sync(1)
        while not (finished := runtime.poll(["long"], 8)):
            pass
        found = finished["long"]
        sample = syncline.Sample(prompt_ids=prompt, completion_ids=found.token_ids.tolist())
        new = runtime.forward([sample])[0].tolist()
        runtime.workers.trainers.call(nudge, 1 / 1.02)
        old = runtime.forward([sample])[0].tolist()
    assert len(prompt) > 128 and set(found.versions) == {0, 1}
    assert old != pytest.approx(new, abs=1e-2)
    expected = [(old, new)[version][index] for index, version in enumerate(found.versions)]
    assert found.logprobs == pytest.approx(expected, abs=1e-3)


def test_a_runtime_samples_at_a_temperature_of_its_own(long_prompts):
    with syncline.Runtime(long_prompts()) as runtime:
        (samples,) = runtime.sample(["Once upon a time"], n=2, max_tokens=8, temperature=0.7)
        for sample, logprobs in zip(samples, runtime.forward(samples), strict=True):
            assert logprobs.tolist() == pytest.approx(sample.logprobs.tolist(), abs=1e-3)


def test_a_cancelled_request_leaves_the_server(long_prompts):
    with syncline.Runtime(long_prompts()) as runtime:
        runtime.sync(0)
        server = runtime.workers.sampler.replicas[0].server

        def is_idle():
            return server.call("/reset_prefix_cache")["success"]

        runtime.submit({"long": Request(runtime.tokenizer.encode(COUNTING), 160, 0, Sampling(0))})
        wait_until(lambda: not is_idle())
        server.call("/pause?mode=keep&clear_cache=false")  # so that it can't end by itself
        assert not is_idle()
        runtime.cancel(["long"])
        wait_until(is_idle)
        server.call("/resume")

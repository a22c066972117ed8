"""Submit, poll and cancel on a mock server, with no trainer."""

import logging
import select
import threading
from contextlib import closing

import pytest

import syncline
from syncline.errors import InputError
from syncline.sampling import Request, SamplerLost, Sampling, generate
from syncline.vllm.sampler import VllmSampler
from syncline.vllm.server import Refusal, Server
from tests.recipes.runs import wait_until
from tests.vllm.mock_server import GENERATE
from tests.vllm.settings import settings_of

REQUEST = Request([5, 6, 7], 2, 0)


@pytest.fixture
def mock(serve):
    return serve()


@pytest.fixture
def sampler(config, mock):
    with closing(VllmSampler(settings_of(config("run", [mock])))) as sampler:
        mock.label = sampler.replicas[0].label(0)
        yield sampler


def hung_up(mock):
    """The connections of the calls that the mock is serving, which the client has closed."""
    return select.select([each for each in list(mock._connections) if each.fileno() >= 0], [], [], 0)[0]


def test_each_request_has_its_own_settings_and_each_caller_its_own_results(sampler, mock):
    sampler.submit({"earlier": REQUEST})
    wait_until(lambda: GENERATE in mock.routes() and not sampler.replicas[0].server.calls)
    (greedy,) = generate(sampler, [Request([5, 6, 7], 3, 0, Sampling(0, 4, 0.5, ("zz",)))])
    wanted = [body["sampling_params"] for route, body in mock.calls if route == GENERATE]
    assert [(each["temperature"], each["top_k"], each["top_p"], each["stop"]) for each in wanted] == [
        (1, 0, 1, []),
        (0, 4, 0.5, ["zz"]),
    ]
    assert (len(greedy.token_ids), len(sampler.poll(["earlier"], 1)["earlier"].token_ids)) == (3, 2)
    assert sampler.poll(["earlier"], 0) == {}


def test_cancelling_closes_a_request_and_a_loss_closes_all_with_no_thread_for_each(sampler, mock):
    mock.holds = lambda position, label: True
    sampler.submit(dict.fromkeys(range(20), REQUEST))
    wait_until(lambda: len(mock._running) == 20)
    assert sum(thread.name.startswith("syncline") for thread in threading.enumerate()) < 20
    sampler.cancel(range(5))
    wait_until(lambda: len(hung_up(mock)) == 5)
    sampler.replicas[0].server.lose("was planted")
    wait_until(lambda: len(hung_up(mock)) == 20)
    with pytest.raises(SamplerLost, match="was planted"):
        sampler.poll([5], 1)


@pytest.mark.parametrize(
    ("mode", "works", "refused"),
    [
        ("processed_logprobs", {"temperature": 0.7}, {"top_k": 3}),
        ("raw_logprobs", {"top_k": 3}, {"temperature": 0.7}),
    ],
)
def test_a_runtime_samples_with_the_settings_that_the_servers_logprobs_allow(
    serve, model, tmp_path, mode, works, refused
):
    vllm = {"urls": serve(logprobs_mode=mode).url, "weights_dir": str(tmp_path)}
    with syncline.Runtime(
        {"model": str(model), "device": "cpu", "rollout": {"engine": "vllm", "vllm": vllm}}
    ) as runtime:
        with pytest.raises(InputError, match=f"vLLM gives {mode}"):
            runtime.sample(["Hello"], **refused)
        for _ in range(2):
            (samples,) = runtime.sample(["Hello"], n=2, max_tokens=4, **works)
            found = runtime.forward_backward(samples, lambda logprobs, sample: -logprobs)
            for sample, logprobs in zip(samples, found, strict=True):
                assert logprobs.tolist() == pytest.approx(sample.logprobs.tolist(), abs=1e-4)
            runtime.optim_step(learning_rate=0.01)


def test_a_call_ignores_proxies_and_logs_no_key(mock, serve, monkeypatch, caplog):
    proxy = serve()
    for name in ("http_proxy", "all_proxy"):
        monkeypatch.setenv(name, proxy.url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("VLLM_API_KEY", "planted-key")
    mock.faults["/planted-path/resume"] = [{"success": True}]
    with caplog.at_level(logging.DEBUG), closing(Server(f"{mock.url}/planted-path", 5)) as server:
        assert server.call("/resume") == {"success": True}
    assert mock.authorization == "Bearer planted-key"
    assert not proxy.calls and "planted" not in caplog.text


def test_many_errors_at_once_from_a_live_server_with_a_host_name_do_not_lose_it(mock, monkeypatch):
    monkeypatch.setattr("syncline.vllm.server._RETRY_DELAYS_S", ())
    count = 33  # more than asyncio has threads, in which it looks names up
    together = threading.Barrier(count)
    mock.faults["/resume"] = [lambda: together.wait(60) * 0 + 500] * count
    with closing(Server(f"http://localhost:{mock.port}", 60)) as server:
        for call in [server.start(server.request("/resume")) for _ in range(count)]:
            with pytest.raises(Refusal, match="status 500"):
                server.result(call)

import syncline
from tests import tiny
from tests.episodes.agents import kit
from tests.episodes.conftest import template  # noqa: F401
from tests.episodes.test_training import configure  # noqa: F401


def test_episodes_are_played_turn_by_turn(configure, serve):  # noqa: F811
    mock = serve(folder=configure("vllm").model.path, max_model_len=8192)
    keys = [
        "rollout.engine=vllm",
        f"rollout.vllm.urls={mock.url}",
        "driver.mode=one_step_off",
        "data.eval=null",
    ]
    run = configure("vllm", *keys, "max_steps=1")
    assert 0 < syncline.train(run)["sampling/sampling_logp_difference/max"] < 1e-4
    assert any(not all(line["tool_mask"]) for line in tiny.read_log(run, "samples"))


def test_an_agents_calls_are_sampled_by_vllm(configure, serve):  # noqa: F811
    mock = serve(folder=configure("vllm").model.path, max_model_len=8192)
    keys = ["rollout.engine=vllm", f"rollout.vllm.urls={mock.url}", "driver.mode=async", "data.eval=null"]
    run = configure("agent", *keys, "episodes.tools=[]", "rollout.max_completion_length=6")
    metrics = syncline.train(run, [], agent=kit.wandering)
    assert metrics["episodes/mean_sequences"] > 1 and metrics["grad_norm"] > 0
    assert 0 < tiny.step_metrics(run)[0]["sampling/sampling_logp_difference/max"] < 1e-4

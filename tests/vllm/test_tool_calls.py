import syncline
from tests import tiny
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

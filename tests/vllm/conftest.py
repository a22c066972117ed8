import warnings

import pytest


@pytest.fixture
def model(tiny_model):
    return tiny_model(num_hidden_layers=2, intermediate_size=72, num_attention_heads=4)


@pytest.fixture
def serve(model):
    """serve(**settings) -> a mock server, which ends with the test."""
    from tests.vllm.mock_server import MockVllm

    # The new name is not in every supported transformers.
    warnings.filterwarnings("ignore", "`past_key_values` is deprecated")
    mocks = []

    def start(**settings):
        mocks.append(MockVllm(settings.pop("folder", model), **settings))
        return mocks[-1]

    yield start
    for mock in mocks:
        mock.die()


@pytest.fixture
def program(serve, tmp_path):
    from tests.vllm.program import Program

    return Program(tmp_path, serve())


@pytest.fixture
def config(run_config, model):
    """config(name, mocks, *overrides) -> a short run on those servers."""

    def make(name, mocks, *overrides):
        common = [f"model={model}", "max_steps=2", "batch_size=2", "rollout.max_completion_length=4"]
        vllm = ["rollout.engine=vllm", f"rollout.vllm.urls={[mock.url for mock in mocks]}"]
        return run_config(name, *common, *vllm, "driver.mode=disaggregated", *overrides)

    return make

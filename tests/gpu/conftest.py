from pathlib import Path

import pytest
import torch


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent == Path(__file__).parent:
            item.add_marker(pytest.mark.gpu)
            item.add_marker(pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))


@pytest.fixture(autouse=True)
def no_fast_path_steps_aside(caplog):
    yield
    assert not [
        each.getMessage() for each in caplog.get_records("call") if each.name.startswith("syncline.kernels")
    ]

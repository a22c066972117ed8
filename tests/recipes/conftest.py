import pytest


@pytest.fixture(scope="session")
def project(tiny_model, tmp_path_factory):
    from tests.recipes.runs import Project

    return Project(tiny_model(), tmp_path_factory.mktemp("project"))

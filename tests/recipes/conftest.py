import pytest

pytest.register_assert_rewrite("tests.recipes.runs")


@pytest.fixture(scope="session")
def project(tiny_model, tmp_path_factory):
    from tests.recipes.runs import Project

    return Project(tiny_model(), tmp_path_factory.mktemp("project"))

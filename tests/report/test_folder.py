import fcntl
import math

import pytest

from syncline.errors import InputError, RunError
from syncline.report.folder import METRICS, SAMPLES, RunFolder


def test_one_run_at_a_time(tmp_path):
    with RunFolder(tmp_path), pytest.raises(InputError, match="another run is using"):
        RunFolder(tmp_path)
    with RunFolder(tmp_path) as folder:
        assert folder.path == tmp_path


def test_the_first_releases_lock_and_ours_exclude_each_other(tmp_path):
    with (tmp_path / ".lock").open("a") as theirs:
        with RunFolder(tmp_path), pytest.raises(BlockingIOError):
            fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        fcntl.flock(theirs, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(InputError, match="another run is using"):
            RunFolder(tmp_path)


def test_a_run_whose_lock_file_was_replaced_writes_nothing_more(tmp_path):
    with RunFolder(tmp_path) as first:
        (tmp_path / ".lock").unlink()
        with RunFolder(tmp_path), pytest.raises(RunError, match="deleted or moved"):
            first.append(METRICS, [{"step": 1}])
    assert not (tmp_path / METRICS).exists()


def test_a_file_in_the_folders_place_is_bad_input(tmp_path):
    (tmp_path / "run").touch()
    with pytest.raises(InputError, match="output_dir: can't write"):
        RunFolder(tmp_path / "run")


def test_logs_are_strict_json_and_a_rewind_drops_later_and_torn_lines(tmp_path):
    with RunFolder(tmp_path) as folder:
        folder.append(METRICS, [{"step": 1, "loss": math.nan}, {"step": 2}])
        with (tmp_path / METRICS).open("a") as file:
            file.write('{"step": 1}')
        folder.rewind(lambda record: record["step"] <= 1)
    assert (tmp_path / METRICS).read_text() == '{"step": 1, "loss": null}\n'
    assert (tmp_path / SAMPLES).read_text() == ""


@pytest.mark.parametrize(
    "write",
    [
        lambda f: f.append(METRICS, [{}]),
        lambda f: f.write(METRICS, []),
        lambda f: f.flush(),
        lambda f: f.rewind(bool),
    ],
)
def test_a_failed_write_names_the_file(tmp_path, write):
    (tmp_path / METRICS).mkdir()
    with RunFolder(tmp_path) as folder, pytest.raises(RunError, match=f"Can't write to .*{METRICS}"):
        write(folder)

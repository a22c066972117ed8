"""Which scores are accepted when a stop signal comes. This process is the controller."""

import os
import signal
import subprocess

import pytest

from syncline.errors import Stopped
from syncline.processes import pool
from syncline.stopping import STOP_SIGNALS, stop_requests
from tests.rewards.kit import is_first_time, signalling, supervisor_of


@pytest.fixture
def score(scoring):
    return scoring({"name": signalling, "args": {"controller": os.getpid()}, "timeout_s": 600})


def test_a_stop_that_reaches_only_the_controller_spoils_only_failures(score, caplog):
    for then in ("crash", "raise", "nan"):
        with stop_requests(), pytest.raises(Stopped):
            score({"texts": ["controller"], "then": then})
    assert "tried again" not in caplog.text
    with stop_requests():
        assert score({"texts": ["controller", ""], "then": "answer"}) == [[1, 1]]


def test_once_a_signal_has_reached_the_supervisor_a_stop_accepts_nothing_and_waits_for_nothing(score):
    for text, then in [("controller supervisor", "hang"), ("controller", "answer")]:
        with stop_requests(), pytest.raises(Stopped):
            score({"texts": [text], "then": then})
        assert score.groups[0].completions[0].reward is None


def test_a_test_program_that_dies_before_the_others_hear_is_no_wrong_answer(scoring, monkeypatch):
    def run_tests(solution_str):
        return subprocess.run(solution_str, shell=True).returncode == 0

    score = scoring(run_tests, lambda solution_str: supervisor_of())
    [[supervisor]] = score(["exit 1"])

    def signal_the_rest(seconds):
        for pid in (int(supervisor), os.getpid()) if seconds == pool.SIGNAL_SPREAD_S else ():
            os.kill(pid, signal.SIGTERM)

    with stop_requests(), monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(pool.time, "sleep", signal_the_rest)
        score(["kill $$"])


def test_a_function_that_starts_no_program_is_never_waited_for(scoring, monkeypatch):
    score = scoring("exact_match")
    monkeypatch.setattr(pool, "SIGNAL_SPREAD_S", None)
    assert score({"texts": ["a"], "answer": "a"}) == [[1]]


def test_without_a_stop_what_was_in_flight_is_scored_again_by_the_same_supervisor(scoring, tmp_path):
    def disturbed(completions):
        if completions == ["always"] or is_first_time(tmp_path / completions[0]):
            os.kill(supervisor_of(), signal.SIGTERM if completions == ["always"] else int(completions[0]))
            return [-1] * len(completions)
        return [supervisor_of(), len(completions)]

    score = scoring(disturbed)
    first, *others = [score([str(int(number)), ""]) for number in STOP_SIGNALS]
    assert first[0][0] > 1 and first[0][1] == 2 and others == [first] * len(others)
    assert score(["always"]) == [[0]] and score.completions[0].failed

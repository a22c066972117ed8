"""The processes of tools and environments: stops, strays, sizes and credentials. This one is the controller."""

import os
import signal
import sys
import time
from contextlib import ExitStack, closing
from functools import partial

import psutil
import pytest

from syncline.config.secrets import remember
from syncline.driver.lookahead import dump_lookahead
from syncline.episodes import session as session_module
from syncline.episodes.host import Sources
from syncline.episodes.session import EnvironmentLost, Session, open_pool
from syncline.errors import InputError, Stopped
from syncline.processes.pool import ProcessLost
from syncline.samples import Completion, EpisodeRecord, Group, Prompt
from syncline.stopping import stop_requests
from tests.episodes import kit
from tests.rewards.kit import is_first_time, supervisor_of


@pytest.fixture
def pool():
    with ExitStack() as stack:
        yield lambda *tools, factory=None: stack.enter_context(closing(open_pool(Sources(tools, factory))))


def run(session, code):
    return session.call("run", {"code": code}, 0)


def session_of(pool):
    return Session(pool, 600, "row 1")


def test_a_stop_spoils_a_call_that_failed_or_whose_supervisor_it_reached(pool):
    session, stop = session_of(pool(kit.run)), f"os.kill({os.getpid()}, 15)"
    with stop_requests():
        assert run(session, f"{stop} or 1") == (True, "1")
        session.finish()
    for code in ("1 / 0", "os._exit(1)", "os.kill(supervisor_of(), 15) or time.sleep(600)", "1"):
        with stop_requests(), pytest.raises(Stopped):
            run(session, f"{stop} or {code}")


def test_an_episode_ends_only_when_a_stop_that_killed_its_program_would_be_known(pool, monkeypatch):
    session = session_of(pool(kit.run))
    monkeypatch.setattr(session_module, "SIGNAL_SPREAD_S", 600)
    supervisor = int(run(session, "supervisor_of()")[1])
    assert run(session, "os.system('kill $$')") == (True, "15")

    def signal_the_rest(seconds):
        for pid in (supervisor, os.getpid()) if seconds else ():
            os.kill(pid, signal.SIGTERM)

    with stop_requests(), monkeypatch.context() as patch, pytest.raises(Stopped):
        patch.setattr(time, "sleep", signal_the_rest)
        session.finish()


def test_environments(pool, tmp_path):
    class Shell:
        def reset(self):
            self.score = lambda: 1

        def get_reward(self):
            return self.score()

        def get_reply(self, text):
            return text * 2**20

        def act(self, how: str) -> str:
            if how == "signal" and is_first_time(tmp_path / "once"):
                os.kill(supervisor_of(), signal.SIGUSR1)
                return "spoilt"
            if how == "exit":
                self.score = sys.exit
            if how == "cycle":
                self.ring, self.modules, self.small = [], [os] * 10**6, [1]
                self.ring.append(self.ring)
            if how == "grow":
                self.log = ["a" * 2**20] * 10**6
            return how

    session = session_of(pool(factory=Shell))
    session.hook("reset", 0, {})
    assert session.call("act", {"how": "signal"}, 0) == (True, "signal")
    assert session.hook("get_reward", 0) == 1
    session.call("act", {"how": "cycle"}, 0)
    assert session.hook("attributes", 0) == {"small": [1]}
    session.call("act", {"how": "grow"}, 0)
    with pytest.raises(InputError, match=r'Shell.attributes on row 1.*"log".*16,777,216 characters'):
        session.hook("attributes", 0)
    with pytest.raises(InputError, match=r"Shell.get_reply on row 1.*1,048,576 characters"):
        session.hook("get_reply", 0, "ab")
    session.call("act", {"how": "exit"}, 0)
    with pytest.raises(EnvironmentLost, match="its get_reward raised SystemExit"):
        session.hook("get_reward", 0)


def test_the_end_of_one_process_takes_its_strays_and_no_others(pool):
    tools = pool(kit.run)
    processes = [tools.take() for _ in range(3)]

    def ask(process, code):
        return tools.call(process, 600, "seeded", "call", 0, "run", {"code": code}).result()[1]

    strays = [eval(ask(process, "start_strays()")) for process in processes]
    for ended, code in enumerate(["os._exit(1)", "os.kill(os.getppid(), 9) or time.sleep(600)"], 1):
        with pytest.raises(ProcessLost):
            ask(processes[ended - 1], code)
        assert [sum(map(psutil.pid_exists, each)) for each in strays] == [0] * ended + [3] * (3 - ended)
    tools.give_back(processes[2])
    tools.close()
    assert not any(map(psutil.pid_exists, strays[2]))


def test_a_result_has_a_limit_and_holds_no_credential(pool):
    session = session_of(pool(partial(kit.run, api_key="medlar-5518-harbour")))
    for code in ("'a' * (2**20 + 1)", "['a' * 2**20] * 10**6"):
        assert run(session, code) == (
            False,
            "run returned more than 1,048,576 characters, which is the limit.",
        )
    assert run(session, "'a' * 2**20") == (True, "a" * 2**20)
    assert run(session, "api_key") == (True, "(hidden-credential)")
    task = "GET /login?token=a1b2c3d4e5f6a7b8 with Authorization: Bearer 0123456789abcdef0123"
    assert run(session, repr(task)) == (True, task)
    assert run(session, "{}[api_key]") == (False, "KeyError: '(hidden-credential)'")


class Shop:
    def reset(self):
        self.word, self.postgres, self.key = "elephant", ["FINAL_ANSWER"], "sloe-7719-thicket"
        return "Use postgres. End with FINAL_ANSWER."

    def get_reply(self, text):
        return text

    def buy(self, text: str) -> str:
        """Fails.

        Args:
            text: With what.
        """
        raise ValueError(text)


def test_a_task_keeps_the_words_that_are_also_someone_s_password(pool, monkeypatch):
    monkeypatch.setenv("POSTGRES_PASSWORD", "postgres")
    remember({"secret": "elephant", "final_token": "FINAL_ANSWER", "api_key": "sloe-7719-thicket"})
    session, error = session_of(pool(factory=Shop)), "no postgres at /shop?code=SAVE10&page_token=2&key=7"
    assert session.hook("reset", 0, {}) == "Use postgres. End with FINAL_ANSWER."
    assert session.hook("get_reply", 0, "elephant sloe-7719-thicket") == "elephant (hidden-credential)"
    assert session.call("buy", {"text": error}, 0) == (False, f"ValueError: {error}")
    attributes = {"word": "elephant", "postgres": ["FINAL_ANSWER"], "key": "sloe-7719-thicket"}
    assert session.hook("attributes", 0) == attributes
    completion = Completion(episode=EpisodeRecord([], environment=attributes))
    [stored] = dump_lookahead([Group(0, Prompt(0, "row 1", [], {}, [1], 1), [completion])]).values()
    assert b"elephant" in stored and b"sloe" not in stored and attributes["key"] == "sloe-7719-thicket"
    session.close()

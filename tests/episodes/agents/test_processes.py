"""Real agents in real processes, and a sampler that reads from a script."""

import json
import os
import threading
from contextlib import ExitStack, closing, suppress
from pathlib import Path

import httpx
import pytest

from syncline.config.load import load_config
from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.driver.groups import sample_groups
from syncline.episodes.runner import EpisodeRequest
from syncline.episodes.toolbox import Toolbox, open_runner
from syncline.errors import InputError
from syncline.report.metrics import group_metrics, sample_records
from syncline.rewards.scorer import Scorer, TrainerState
from syncline.samples import Group
from syncline.sampling import Sampling
from tests import templates
from tests.episodes.agents import kit
from tests.episodes.agents.script import END, Script
from tests.episodes.test_episodes import call
from tests.recipes.runs import wait_until
from tests.rewards.kit import has_ended


class Troupe:
    def __init__(self, toolbox, rows):
        self.toolbox, self.script = toolbox, Script(tokenizer := templates.tokenizer("qwen3"))
        self.reader = Detokenizer(tokenizer, templates.end_token_ids("qwen3"))
        prompts = Prompts(load_rows(rows, {}, "dataset"), tokenizer, 8000, 200)
        self.prompts = toolbox.offer(prompts, self.reader.end_token_ids)

    def play(self):
        """An episode for each row, scored as one group."""
        draws = [(row, self.prompts[row]) for row in range(len(self.prompts))]
        groups = sample_groups(self.script, self.reader, draws, 1, Sampling(), (), self.toolbox.episodes)
        for each in groups:
            each.completions[0].prompt_ids = None
        self.group = Group(0, draws[0][1], [each.completions[0] for each in groups])
        with Scorer(self.toolbox.rewards) as scorer:
            scorer.score([self.group], TrainerState(0, 0, 0))
        assert not self.script.sessions
        return self.group.completions


@pytest.fixture
def troupe():
    with ExitStack() as stack:

        def make(agent, rows, **keys):
            toolbox = stack.enter_context(Toolbox(load_config({"model": "m", "episodes": keys}), agent=agent))
            return Troupe(toolbox, rows)

        yield make


def solve(prompt):
    """As a model that can use `add` would."""
    has_sum = "<tool_response>\n5" in prompt or "Observation:\n5" in prompt
    last = call("final_answer", answer="It is 5.") if "final_answer" in prompt else "It is 5."
    begun, line = prompt.rpartition("assistant\n")[2], last if has_sum else call("add", a=2, b=3)
    return (f"<think>\n{'' if begun else 'Hm.'}\n</think>\n\n{line}{END}").removeprefix(begun)


@pytest.mark.parametrize(
    ("agent", "sequences"),
    [
        ("with_openai", 1),
        *(
            pytest.param(*each, marks=pytest.mark.exhaustive)
            for each in [
                ("with_openai_agents", 1),
                ("with_openai_agents_on_chat", 1),
                ("with_langchain", 1),
                ("with_smolagents", 2),
            ]
        ),
    ],
)
def test_real_clients_finish_an_episode_with_a_tool(troupe, agent, sequences):
    it = troupe(
        f"{Path(kit.__file__).with_name('clients.py')}:{agent}",
        [{"prompt": "2+3?", "stream": flag} for flag in (False, True)],
    )
    it.script.say = solve
    for each in it.play():
        assert (each.episode.fault, each.reward, each.episode.turns) == (None, 1, 2)
        assert len(each.sequences) == sequences


def test_an_agent_that_breaks_gets_the_worst_score_of_its_group_and_is_shown(troupe, caplog, monkeypatch):
    monkeypatch.setenv("JUDGE_API_KEY", secret := "sk-9fK2mQ7xL4pZ8wT1vB6nR3")
    faults = {
        "silent": "never called the model",
        "raise": '"raise": lambda: {}[os.environ["JUDGE_API_KEY"]]',
        "exit": "SystemExit",
        "sleep": '"sleep": lambda: time.sleep(600)',
        "await": "await asyncio.sleep(600)",
        "spin": "neither called the model nor ended in 1.5 s",
        "crash": "crashed its process (exit status 3)",
        "killed": "crashed its process (Killed)",
    }
    it = troupe(kit.failing, [{"prompt": way} for way in ("sound", "nan", *faults)], timeout_s=1.5)
    sound, *broken = it.play()
    assert (sound.reward, sound.failed) == (-2, False)
    assert [(each.reward, each.failed) for each in broken] == [(-2, True)] * len(broken)
    for index, expected in enumerate(faults.values(), 2):
        [line] = sample_records(1, it.group, index, 0.0)
        assert expected in line["episode_error"] and expected in caplog.text
        assert secret not in line["episode_error"] and "agent_host" not in line["episode_error"]
        assert any(line["tool_mask"]) == (index > 2)
    assert group_metrics([it.group])["episodes/failed"] == len(faults)


def test_waiting_for_the_model_is_not_held_against_an_agent_and_cancelling_ends_it(troupe, tmp_path):
    def agent(base_url, api_key):
        (tmp_path / str(os.getpid())).touch()
        kit.ask(base_url, api_key, "Hi")

    it = troupe(agent, [{"prompt": "Go"}], timeout_s=0.5, max_concurrency=2)
    it.script.say, later = lambda prompt: None, threading.Event()
    with closing(open_runner(it.toolbox.episodes, it.script, overlaps=False)) as runner:
        runner.submit({key: EpisodeRequest(it.prompts[0], (key,), Sampling()) for key in range(3)})
        wait_until(lambda: runner.poll(range(3), 1) or len(it.script.waiting) == 2)
        threading.Timer(1.2, later.set).start()
        while not later.is_set():
            assert not runner.poll(range(3), 1) and len(it.script.requests) == 2
    assert not it.script.waiting and not it.script.sessions
    wait_until(lambda: all(has_ended(int(path.name)) for path in tmp_path.iterdir()))


def test_each_episode_has_its_own_process_and_key_and_both_end_with_it(troupe, tmp_path, monkeypatch):
    monkeypatch.setenv("http_proxy", "http://127.0.0.1:9")
    rows = [{"prompt": f"I am {index}", "folder": str(tmp_path), "index": index} for index in range(3)]
    it = troupe(f"{kit.__file__}:through_a_program", rows)
    assert [(each.reward, each.episode.prompt) for each in it.play()] == [
        (row["index"], [kit.user(row["prompt"])]) for row in rows
    ]
    for path in tmp_path.iterdir():
        url, key = json.loads(path.read_text())
        assert has_ended(int(path.name)) and url.startswith("http://127.0.0.1:")
        response = httpx.get(f"{url}/models", headers={"Authorization": f"Bearer {key}"}, trust_env=False)
        assert response.status_code == 401


def test_what_an_episode_leaves_behind_does_not_reach_the_next(troupe):
    ways = ["thread", "next", "task", "next", "closed", "unset", "alarm", "next"]
    played = troupe(kit.untidy, [{"prompt": way} for way in ways], max_concurrency=1).play()
    assert [(each.episode.fault, each.episode.turns) for each in played] == [(None, 1)] * len(ways)
    assert len({each.reward for each in played}) == 3  # processes


@pytest.mark.parametrize(
    "library", ["", "import os; FILE = open(f'{__file__}.{os.getpid()}', 'w')", "import os; os.getpid = None"]
)
def test_every_process_loads_the_agent_as_the_first_did(troupe, tmp_path, monkeypatch, library):
    """Libraries are imported once for all, unless they then share a file or break."""
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "library.py").write_text(f"import os\nPID = os.getpid()\n{library}")
    (tmp_path / "agent.py").write_text(
        "import os\nGETPID, TAKEN = os.getpid, os.environ.pop('TAKEN')\nimport library\nos.getpid = GETPID\n"
        "os.getpid()\ndef run(**_): raise ValueError(library.PID == os.getpid())"
    )
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setenv("TAKEN", "1")
    [each] = troupe(f"{tmp_path}/agent.py:run", [{"prompt": "Go"}]).play()
    assert each.episode.fault.endswith(f"ValueError: {bool(library)}")


def test_a_fault_that_repeats_is_no_flood_and_hides_the_agents_own_credentials(troupe, caplog):
    def agent(base_url, api_key, prompt):
        if prompt == "long":
            with suppress(OSError):
                kit.ask(base_url, api_key, "Hi " * 9000)
            return
        os.environ["OWN_API_KEY"] = secret = "7hQ2mZ9xL4pK8wT1vB6nR5"
        raise ValueError(secret)

    played = troupe(agent, [{"prompt": "long"}, *[{"prompt": "Go"}] * 11], max_concurrency=4).play()
    assert len(caplog.records) == 3 and "10 times" in caplog.text and "7hQ2mZ9" not in caplog.text
    assert "Its last request was refused" in played[0].episode.fault


def test_episodes_fit_the_limit_on_open_files_and_a_runner_may_close_after_the_run(troupe, monkeypatch):
    monkeypatch.setattr("syncline.episodes.agent.raise_open_files", lambda: 140)
    with pytest.raises(InputError, match=r"ulimit -n.* use 3 or fewer"):
        troupe(kit.failing, [{"prompt": "sound"}], max_concurrency=4)
    it = troupe(kit.failing, [{"prompt": "sound"}])
    assert it.toolbox.agent.max_concurrency == 3
    with closing(open_runner(it.toolbox.episodes, it.script, overlaps=False)) as runner:
        runner.submit({0: EpisodeRequest(it.prompts[0], (), Sampling())})
        it.toolbox.agent.close()


def test_the_order_in_which_calls_arrive_does_not_change_their_noise(troupe):
    lock = threading.Lock()  # which can't be pickled
    it = troupe(lambda **given: lock and kit.at_once(**given), [{"prompt": "Go"}])
    it.play()
    it.play()
    asked = [(each.prompt_ids, each.noise_key) for each in it.script.requests]
    assert sorted(asked[:4]) == sorted(asked[4:]) and len({key for _, key in asked}) == 4


@pytest.mark.parametrize(
    ("agent", "row", "keys", "message"),
    [
        (lambda prompt: 1, {}, {}, 'episodes.agent, "<lambda>": it has no parameter "base_url"'),
        (kit.gated, {}, {}, 'needs the column "gate", which dataset lacks'),
        (kit.failing, {"api_key": "a"}, {}, 'has a column "api_key"'),
        (lambda **_: "5", {}, {}, "on dataset, index 0: it returned '5'. Return a number"),
        (kit.failing, {}, {"tools": "a.py:b"}, "episodes.agent can't be used with episodes.tools"),
        (None, {}, {"host": "0.0.0.0"}, "episodes.host has no effect without an agent"),
        (7, {}, {}, "agent is 7"),
    ],
)
def test_what_cannot_work_is_refused(troupe, agent, row, keys, message):
    with pytest.raises(InputError, match=message):
        troupe(agent, [{"prompt": "Go", **row}], **keys).play()

"""`syncline serve` as a program of its own, with the real `openai` client."""

import os
import re
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import openai
import pytest
import torch
import transformers

from syncline.cli.main import main
from tests import stock, tiny
from tests.recipes import runs

QUESTION = [{"role": "user", "content": "Hi"}]
IDS = {"return_token_ids": True}


def _serve(log, arguments, key):
    sys.stdout = sys.stderr = log.open("w")
    sys.argv = ["syncline", "serve", *map(str, arguments), "--port", "0"]
    os.environ["SYNCLINE_API_KEY"] = key
    main()


@contextmanager
def serving(folder, *arguments, key=""):
    (log := folder / "serve.log").touch()
    process = runs._FORKS.Process(target=_serve, args=(log, arguments, key))
    process.start()
    try:
        runs.wait_until(lambda: "/v1\n" in log.read_text() or not process.is_alive())
        assert process.is_alive(), log.read_text()
        url = re.search(r"http://127.0.0.1:\d+/v1", log.read_text())[0]
        yield openai.OpenAI(base_url=url, api_key=key or "any", max_retries=0)
        os.kill(process.pid, signal.SIGTERM if key else signal.SIGINT)
        process.join(runs.DEADLINE_S)
        assert process.exitcode == 0 and "Traceback" not in log.read_text()
    finally:
        process.kill()


@pytest.fixture(scope="module")
def run(project):
    return Path(project.unbroken_with("max_steps=1").output_dir)


@pytest.fixture(scope="module")
def client(run, tmp_path_factory):
    with serving(
        tmp_path_factory.mktemp("serve"), run, "rollout.kv_cache_mb=0.1", "rollout.max_completion_length=40"
    ) as client:
        yield client


def test_a_finished_run_answers_as_its_model_does_in_transformers(run, client):
    model, tokenizer = stock.load(run / "final"), transformers.AutoTokenizer.from_pretrained(run / "final")
    texts = ["Hi", "Name a cat.", "2+2?", "Go"]

    def ask(text):
        messages = [{"role": "user", "content": text}]
        return client.chat.completions.create(
            model="a", messages=messages, temperature=0, logprobs=True, extra_body=IDS
        )

    for text, response in zip(texts, ThreadPoolExecutor().map(ask, texts), strict=True):
        asked = tokenizer.apply_chat_template([{"role": "user", "content": text}], add_generation_prompt=True)
        prompt_ids, [choice] = asked["input_ids"], response.choices
        expected = model.generate(torch.tensor([prompt_ids]), do_sample=False, max_new_tokens=40)[0].tolist()
        assert response.prompt_token_ids + choice.token_ids == expected
        logprobs = stock.logprobs(model, prompt_ids, choice.token_ids).tolist()
        assert [each.logprob for each in choice.logprobs.content] == pytest.approx(logprobs, abs=1e-4)


def test_a_stream_comes_as_it_is_sampled_and_says_what_its_seed_says_unstreamed(client):
    def ask(**options):
        return client.chat.completions.create(
            model="a", messages=QUESTION, n=12, seed=1, extra_body=IDS, **options
        )

    texts = [each.message.content for each in ask(max_tokens=90).choices]
    assert len(set(texts)) == 12
    stops = [
        text[at : at + 2] for text in texts for at in (3, 7) if text[at : at + 2].isascii() and text[at + 2 :]
    ]
    for stop in ([], stops):
        whole, chunks = (
            ask(max_tokens=90, stop=stop).choices,
            list(ask(max_tokens=90, stop=stop, stream=True)),
        )
        for index, choice in enumerate(whole):
            own = [each.choices[0] for each in chunks if each.choices[0].index == index]
            assert "".join(each.delta.content or "" for each in own) == choice.message.content
            assert (own[-1].token_ids, own[-1].finish_reason) == (choice.token_ids, choice.finish_reason)
        assert stop or len(chunks) > 2 * 12


def test_it_outlives_what_it_refuses(client):
    with pytest.raises(openai.BadRequestError, match="rollout.kv_cache_mb=0.1 holds"):
        client.chat.completions.create(model="a", messages=QUESTION, max_tokens=8000)
    for header in ({"Origin": "http://localhost:1"}, {"Host": "rebound.invalid"}, {"Host": "localhost:x"}):
        with pytest.raises(openai.PermissionDeniedError, match="SYNCLINE_API_KEY"):
            client.models.list(extra_headers=header)
    assert client.responses.create(model="a", input="Hi", temperature=1e-40).usage.output_tokens > 0


def test_a_config_of_any_algorithm_on_two_ranks_behind_a_key(tiny_model, tmp_path):
    (tmp_path / "a.yaml").write_text(f"model: {tiny_model(num_hidden_layers=1)}\nalgorithm: {{name: dpo}}")
    with serving(tmp_path, tmp_path / "a.yaml", "trainer.tp=2", key="secret") as client:
        assert client.chat.completions.create(
            model="a", messages=tiny.ROWS[0]["prompt"], max_tokens=3
        ).choices
        with pytest.raises(openai.AuthenticationError):
            client.with_options(api_key="other").models.list()


def test_what_cannot_be_served_is_refused(tiny_model, tmp_path, monkeypatch, capsys):
    (tmp_path / "checkpoints").mkdir()
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        for *arguments, message in [
            (tmp_path, "has not finished"),
            (tiny_model(), "data.max_length=99", "another --host or --port"),
            (tiny_model(), "eval.temperature=0.5", "eval.temperature has no effect on serving"),
        ]:
            monkeypatch.setattr(sys, "argv", ["syncline", "serve", *map(str, arguments), "--port", port])
            with pytest.raises(SystemExit):
                main()
            assert message in capsys.readouterr().err

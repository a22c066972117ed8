import json
import os
from urllib.parse import quote_plus

import pytest

from syncline.config import secrets
from syncline.config.credentials import HIDDEN
from syncline.config.document import to_yaml
from syncline.config.load import load_config
from syncline.config.secrets import expand, redacted, remember, scrub, scrub_keys
from syncline.errors import InputError
from tests.configs import dump_config

KEY, HEX, COMMIT = "Zq7planted41Xw", "a81f3c77d0e94b2f9c11a81f3c77d0e9", "7ae557604adf67be5041" * 2


@pytest.fixture(autouse=True)
def nothing_noted(monkeypatch):
    monkeypatch.setattr(secrets, "_noted", {})
    monkeypatch.setattr(secrets, "_keys", {})
    secrets._remember_environment.cache_clear()


NAMES = (
    "api_key apiKey APIKEY x-api-key Authorization cookie token password key judge_key HF_TOKEN auth_header"
)
NAMES += " client_secret aws_secret_access_key api_key_2 Ocp-Apim-Subscription-Key"
NAMES += " api_key_judge OPENAI_API_KEY_PROD api_key_backup password_db secret_judge token_for_judge db_pass"
SECRET = [
    *(f'{{"{name}": "@@"}}' for name in NAMES.split()),
    '{"client": {"retries": [{"api_keys": ["@@", "@@"]}]}}',
    '{"auth": {"anything": "@@"}}',
    '{"judge_keys": ["@@"], "keys": ["@@"], "tokens": {"judge": "@@"}}',
    '{"headers": {"X-Custom": "@@", "Content-Type": "application/json"}}',
    '{"headers": ["x-api-key: @@", "Accept: application/json"]}',
    '{"headers": [["x-api-key", "@@"], ["Accept", "application/json"]]}',
    '{"headers": [{"name": "x-api-key", "value": "@@"}]}',
    '{"url": "https://@@@host/v1?model=big&key=@@&sig=@@#top"}',
    '{"anything": "Bearer @@"}',
    '{"command": "judge --token @@ --api-key=@@ --fast"}',
    '{"command": ["judge", "--hf-token", "@@", "--fast"]}',
    '{"database": "Server=db;Password=@@;Port=1"}',
    '{"options": "{\\"api_key\\": \\"@@\\"}"}',
]


@pytest.mark.parametrize("form", SECRET)
def test_a_credential_is_hidden_and_all_around_it_stays(form):
    args, hidden, named = (json.loads(form.replace("@@", text)) for text in (KEY, HIDDEN, "${JUDGE_KEY}"))
    assert redacted({"rewards": [{"args": args}]}) == {"rewards": [{"args": hidden}]}
    assert redacted(hidden) == hidden and redacted(named) == named
    remember(args)
    assert scrub(f"refused {KEY}!") == f"refused {HIDDEN}!"


@pytest.mark.parametrize(
    ("args", "hidden"),
    [
        ({"note": "use sk-proj-0123456789abcdefgh now"}, {"note": f"use {HIDDEN} now"}),
        ({"answer_key": "hf_" + "aB" * 17}, {"answer_key": HIDDEN}),
        ({"password": 123456, "api_key": "x"}, {"password": HIDDEN, "api_key": HIDDEN}),
        ({"url": "redis://me:p@ss@host"}, {"url": f"redis://{HIDDEN}@host"}),
        ({"url": "redis://${USER}:pw@host"}, {"url": f"redis://${{USER}}:{HIDDEN}@host"}),
        ({"cookie": f"a={KEY}; sessionid=${{S}}"}, {"cookie": f"a={HIDDEN}; sessionid=${{S}}"}),
        ({"token": KEY * 2, "url": f"http://h/{KEY * 2}/"}, {"token": HIDDEN, "url": f"http://h/{HIDDEN}/"}),
        *(({name: HEX}, {name: HIDDEN}) for name in ("reward_key", "score_token", "data_token")),
        *(({name: "SECRET-one"}, {name: HIDDEN}) for name in ("token", "judge_key", "authorization")),
        ({"password_db": "plain", "url": "h?key=a"}, {"password_db": HIDDEN, "url": f"h?key={HIDDEN}"}),
        ({"dsn": "host=h password=p$ss#1 port=1"}, {"dsn": f"host=h password={HIDDEN} port=1"}),
        ({"dsn": "Pwd=Tr0ub&dor;Port=1"}, {"dsn": f"Pwd={HIDDEN};Port=1"}),
        ({"url": "https://me:pa/s#s@h/v1"}, {"url": f"https://{HIDDEN}@h/v1"}),
        ({"command": "curl -u me:plain h"}, {"command": f"curl -u {HIDDEN} h"}),
        ({"urls": [f"http://h:80/{HEX}/v1"]}, {"urls": [f"http://h:80/{HIDDEN}/v1"]}),
        (
            {"to": "https://h/services/T01/xK3qPzLmNb7VcDwRtYuHgFsA"},
            {"to": f"https://h/services/T01/{HIDDEN}"},
        ),
    ],
)
def test_odd_credentials(args, hidden):
    assert redacted(args) == hidden == redacted(hidden)


def test_ordinary_settings_stay():
    args = {
        "max_tokens": 77,
        "answer_key": "finalAnswer2",
        "key": "ground_truth",
        "token": "</think>",
        "eos_token": "END_OF_TURN",
        "stop_tokens": ["Observation:"],
        "use_auth_token": True,
        "api_key": None,
        "api_key_env": "OPENAI_API_KEY",
        "secret_word": "banana",
        "author": "Somebody123",
        "headers": ["Name", "Age"],
        "pattern": r"password: (\w+)",
        "prompt": "The bearer of bad news. Key: answer briefly",
        "url": "https://host/a@b?model=big&max_tokens=100",
        "repository": "ssh://deploy@host/a.git",
        "dsn": "postgres://postgres_user:${PW}@host",
        **{"reward_pass": 1, "n_pass": 3, "secret": 7, "auth": "none", "test_key": "public_test_cases"},
        "keys": ["final_answer_text", "explanation", "groundTruth", "gsm8k_answer", "pass_rate"],
        "tokens": ["FINAL_ANSWER", "ANSWER:", "<|reserved_200|>", 151645],
        "answer_pat": r"#### (\d+)",
        "patterns": [r"(?P<key>\w+)&code=(\d+)", r"#key=(\d+)", "Reply as key: FINAL_ANSWER"],
        "urls": ["https://h/judge?lang_code=en&page_token=2", "https://h:80/Qwen2.5-Coder-7B-Instruct/a@b"],
        **{"revision": COMMIT, "sha256": HEX * 2, "file": f"https://h/a/b/resolve/{COMMIT}/c.json"},
        **{"key_file": f"/cache/{HEX}/judge-key", "tokenizer": f"/hub/snapshots/{COMMIT}"},
        "code": "secret = draw(100)",
    }
    config = load_config({"model": "a/b", "rewards": [{"name": "regex", "args": args}]})
    values = config.model_dump(mode="json", by_alias=True)
    values["data"]["columns"] = {"password": "column_7"}
    assert redacted(values) == values


def test_a_stored_config_loads_and_its_placeholder_never_reaches_a_reward(tmp_path):
    config = load_config({"model": "a/b", "rewards": [{"name": "regex", "args": {"a": {"api_key": KEY}}}]})
    (path := tmp_path / "config.yaml").write_text(to_yaml(redacted(config.model_dump(by_alias=True))))
    with pytest.raises(InputError, match=r"args\.a\.api_key has .* Give the key, or name an environment"):
        expand(load_config(path).rewards[0].args, "args")


def test_a_server_s_address_is_stored_without_its_key_and_is_then_asked_for():
    rollout = {"engine": "vllm", "vllm": {"urls": [f"http://127.0.0.1:8000/{HEX}"]}}
    stored = redacted(
        load_config({"model": "a/b", "rollout": rollout}).model_dump(mode="json", by_alias=True)
    )
    assert HEX not in str(stored)
    with pytest.raises(InputError, match="Give the whole address again"):
        load_config(stored)


def test_variables_are_read_for_the_reward_and_stay_as_written_in_the_config(monkeypatch):
    for name, value in {"JUDGE": KEY, "ON": "true", "lower": "1"}.items():
        monkeypatch.setenv(name, value)
    args = {"a": ["${JUDGE}", {"b": "Bearer ${JUDGE} ${ON}"}], "c": "${lower}", "d": "$${JUDGE}", "e": 1}
    assert expand(args, "args") == {
        "a": [KEY, {"b": f"Bearer {KEY} true"}],
        "c": "1",
        "d": "${JUDGE}",
        "e": 1,
    }
    assert scrub(f"{KEY} true 1") == f"{HIDDEN} true 1"
    assert KEY not in dump_config(load_config({"model": "a/b", "rewards": [{"name": "x", "args": args}]}))
    with pytest.raises(InputError, match=r"args\.a\.0 has \$\{ABSENT\}, but .* is not set"):
        expand({"a": ["x${ABSENT}"]}, "args")


@pytest.mark.parametrize("text", [r"\${2}", r"^\${A}$", "Grade ${answer}, for $${price}", "$HOME ${}"])
def test_regexes_and_templates_are_no_variables(text):
    assert expand({"pattern": text}, "args") == {"pattern": text}


def test_a_credential_is_scrubbed_however_a_message_quotes_it(monkeypatch):
    odd = 'pä/ss +"w\\ord-0123456789'
    remember({"password": odd, "api_key": "EMPTY", "url": "https://me:hunter22@host"})
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for form in (odd, quote_plus(odd), repr(odd)[1:-1], json.dumps(odd)[1:-1], odd[:18], "hunter22", KEY):
        assert scrub(f"<{form}> EMPTY") == f"<{HIDDEN}> EMPTY"


def test_a_task_s_text_loses_only_what_can_t_be_ordinary_text(monkeypatch):
    model = "meta-llama/Llama-3.1-405B-Instruct"
    for name, value in {"POSTGRES_PASSWORD": "postgres", "MODEL": model, "LOGIN": HEX}.items():
        monkeypatch.setenv(name, value)
    named = {"model": "${MODEL}", "who": "${LOGIN}"}
    expand(
        {"secret": "elephant", "final_token": "FINAL_ANSWER", "api_keys": [KEY, "sk-planted"], **named}, ""
    )
    task = f"Use postgres. Ask {model} for an elephant at /shop?key=SAVE10. End with FINAL_ANSWER."
    assert scrub_keys(f"{task} {KEY} {HEX} sk-planted") == f"{task} {HIDDEN} {HIDDEN} {HIDDEN}"
    assert scrub("postgres elephant") == f"{HIDDEN} {HIDDEN}"


def test_the_environment_is_read_again_only_when_it_has_changed(monkeypatch):
    scrub("")
    decoded = []
    monkeypatch.setattr(os.environ, "decodevalue", lambda raw: decoded.append(raw) or os.fsdecode(raw))
    assert scrub(KEY) == KEY and not decoded
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    assert scrub(KEY) == HIDDEN and decoded


def test_a_config_knows_its_file_which_is_no_part_of_its_value(tmp_path):
    (path := tmp_path / "run.yaml").write_text("model: a/b")
    config, plain = load_config(path), load_config({"model": "a/b"})
    assert (config.source_file, load_config(config, ["seed=1"]).source_file) == (path, path)
    assert plain.source_file is None and config == plain and dump_config(config) == dump_config(plain)


@pytest.mark.parametrize(
    "override",
    [
        "rewards.7.args.api_key=@@",
        "rewards.0.args.password=#@@",
        "rewards.0.args.password=*@@",
        "rewards.0.args.password=!@@ a",
        "rewards.0.args={headers: {X-Mine: @@}",
        "rewards.0.args=@@",
        "rewards.0.args.api_key:@@",
        "rewards.0.arg.api_key=@@",
        "rewards.0={name: f, api_key:@@}",
        "rewards={name: f, args: {api_key: @@}}",
        f"rewards.0.args=[{{pad: {'x' * 30}, token: @@}}]",
        "hf_token=@@",
        "rollout.vllm.urls=https://me:@@@host",
        "cluster={backend: ray, address: 'ray://host?token=@@'}",
        "rollout.vllm.args=[--api-key, @@]",
    ],
)
def test_a_refusal_quotes_no_credential(override):
    with pytest.raises(InputError) as refusal:
        load_config({"model": "a/b", "rewards": [{"name": "f"}]}, [override.replace("@@", KEY)])
    assert KEY[:5] not in str(refusal.value) and "override " in str(refusal.value)


def test_a_config_prints_without_its_credentials():
    config = load_config({"model": "a/b", "rewards": [{"name": "f", "args": {"api_key": KEY, "n": 77}}]})
    assert all(KEY not in text and "'n': 77" in text for text in (repr(config), str(config.rewards[0])))
    assert config.rewards[0].args["api_key"] == KEY

"""Episodes with real templates and real tool processes, and a sampler that reads from a script."""

import json
import threading
import time
from contextlib import ExitStack, closing
from functools import partial

import pytest
import transformers

import syncline
from syncline.config.load import load_config
from syncline.data.prompts import Prompts
from syncline.data.rows import load_rows
from syncline.data.tokens.detokenizer import Detokenizer
from syncline.driver.groups import sample_groups
from syncline.episodes.runner import EpisodeRequest, EpisodeRunner
from syncline.episodes.toolbox import Toolbox
from syncline.errors import InputError, RunError
from syncline.processes import pool
from syncline.processes.supervisor import shared_supervisor
from syncline.rewards.scorer import Scorer, TrainerState
from syncline.samples import Completion
from syncline.sampling import Sampling
from tests.episodes import kit
from tests.rewards.kit import has_ended

QUESTION = [{"role": "user", "content": "Go."}]
END = "<|im_end|>"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


class Theatre:
    """Each episode says the script's next line, a character a token."""

    def __init__(self, tokenizer, toolbox, row, lengths):
        self.tokenizer, self.toolbox, self.unanswered = tokenizer, toolbox, {}
        ends = frozenset(tokenizer.convert_tokens_to_ids([END, "<|eot_id|>"]))
        self.reader = Detokenizer(tokenizer, ends)
        self.prompt = toolbox.offer(Prompts(load_rows([row], {}, "dataset"), tokenizer, *lengths), ends)[0]

    def play(self, *lines, size=1, draw=0):
        self.lines, self.requests = iter(lines), []
        draws = [(draw, self.prompt)]
        return sample_groups(self, self.reader, draws, size, Sampling(), ("test",), self.toolbox.episodes)[0]

    def submit(self, requests):
        self.unanswered |= requests

    def cancel(self, request_ids):
        self.unanswered = {each: turn for each, turn in self.unanswered.items() if each not in request_ids}

    def poll(self, request_ids, passes):
        asked = {each: self.unanswered.pop(each) for each in list(self.unanswered) if each in request_ids}
        return dict(zip(asked, self.answer(asked.values()), strict=True))

    def wake(self):
        pass

    def answer(self, requests):
        self.requests += requests
        line = next(self.lines)
        ids = line if isinstance(line, list) else self.tokenizer.encode(line, add_special_tokens=False)
        turns = [ids[: request.max_new_tokens] for request in requests]
        return [
            Completion(
                turn,
                [-1.0] * len(turn),
                [],
                [len(self.requests)] * len(turn),
                "stop" if turn == ids else "length",
            )
            for turn in turns
        ]

    def results(self, *turn):
        episode = self.play("\n".join(turn) + END, "Done." + END).completions[0].episode
        assert episode.messages[-1] == {"role": "assistant", "content": "Done."}
        return [message["content"] for message in episode.messages if message["role"] == "tool"]


@pytest.fixture
def theatre(tiny_model, template):
    with ExitStack() as stack:

        def make(tools=None, factory=None, chat="qwen2_5", row=(), lengths=(8000, 2000), **keys):
            tokenizer = transformers.AutoTokenizer.from_pretrained(tiny_model())
            tokenizer.add_special_tokens({"bos_token": "<|begin|>", "extra_special_tokens": ["<|eot_id|>"]})
            tokenizer.add_tokens(["ZY"])
            tokenizer.chat_template = chat if "{" in chat else template(chat)
            toolbox = stack.enter_context(
                Toolbox(load_config({"model": "m", "episodes": keys}), tools, factory)
            )
            return Theatre(tokenizer, toolbox, {"prompt": QUESTION, **dict(row)}, lengths)

        yield make
    assert all(
        map(has_ended, [child.pid for child in shared_supervisor(pool.__name__).process.children(True)])
    )


def rendered(stage, episode, tools=None):
    text = stage.tokenizer.apply_chat_template(episode.prompt + episode.messages, tools=tools, tokenize=False)
    return stage.tokenizer.encode(text.rstrip("\n"), add_special_tokens=False)


SCRIPTS = {
    "qwen2_5": [
        f"Let me see.\n{call('add', a=2, b=3)}\n{call('measure', sizes=[1.5, 2], unit='ft')}{END}",
        call("add", a=5) + END,
        "It is 5." + END,
    ],
    "qwen3": [
        f"<think>\nI could {call('fail')}\n</think>\n\n{call('add', a=2, b=3)}{END}",
        f"<think>\nAgain.\n</think>\n\n{call('add', a=5)}{END}",
        f"<think>\nSo.\n</think>\n\nIt is 5.{END}",
    ],
    "llama3_2": [
        '{"name": "add", "parameters": {"a": 2, "b": 3}}<|eot_id|>',
        '{"name": "add", "parameters": {"a": 5}}<|eot_id|>',
        "It is 5.<|eot_id|>",
    ],
    "qwen3_coder": [
        f"<tool_call>\n<function=add>\n<parameter=a>\n5\n</parameter>\n</function>\n</tool_call>{END}",
        "It is 5." + END,
    ],
}


@pytest.mark.parametrize("chat", SCRIPTS)
def test_the_joined_tokens_are_the_templates_and_the_messages_are_trls(theatre, chat):
    from trl.chat_template_utils import add_response_schema, parse_response

    tools, parser = [kit.add, kit.measure], theatre(chat=chat).tokenizer
    add_response_schema(parser)
    stage = theatre(tools, chat=chat)
    group = stage.play(*SCRIPTS[chat])
    [completion] = group.completions
    episode, whole = completion.episode, group.prompt.token_ids + completion.token_ids.tolist()
    assert whole == rendered(stage, episode, tools)
    assert stage.tokenizer.decode(completion.of_sampled(completion.token_ids)) == "".join(SCRIPTS[chat])
    assert completion.logprobs.tolist() == [
        -(index in completion.sampled) for index in range(len(completion.token_ids))
    ]
    assert completion.versions.tolist() == sorted(completion.versions) and len(completion.versions) == len(
        completion.logprobs
    )
    assert all(request.prompt_ids == whole[: len(request.prompt_ids)] for request in stage.requests)
    assert len({request.noise_key for request in stage.requests}) == len(SCRIPTS[chat])
    assert [message for message in episode.messages if message["role"] == "assistant"] == [
        parse_response(parser, parser.encode(line, add_special_tokens=False), request.prompt_ids, tools)
        for line, request in zip(SCRIPTS[chat], stage.requests, strict=True)
    ]
    assert episode.messages[-2] == {"role": "tool", "name": "add", "content": "5"}
    assert episode.tool_failures == 0


def test_sampled_tokens_are_kept_where_the_tokenizer_would_merge_them(theatre):
    stage = theatre([kit.add])
    encode = partial(stage.tokenizer.encode, add_special_tokens=False)
    first = encode("Z") + encode("Y") + encode(call("add", a=1) + END)
    assert len(encode(stage.tokenizer.decode(first))) < len(first)
    completion = stage.play(first, END).completions[0]
    assert completion.token_ids[: len(first)].tolist() == first
    assert stage.requests[1].prompt_ids == stage.prompt.token_ids + completion.token_ids.tolist()[:-1]


def test_a_turn_that_a_stop_string_ended_is_closed_by_the_template(theatre):
    stage = theatre([kit.add])
    group = stage.play(call("add", a=1), "1" + END)
    [completion] = group.completions
    assert group.prompt.token_ids + completion.token_ids.tolist() == rendered(
        stage, completion.episode, [kit.add]
    )
    assert stage.tokenizer.decode(completion.of_sampled(completion.token_ids)) == call("add", a=1) + "1" + END


def test_whatever_goes_wrong_in_a_call_the_model_reads_an_error_and_goes_on(theatre):
    stage = theatre([kit.add, kit.fail], timeout_s=1, lengths=(8000, 5000))
    cases = {
        call("fail", how="raise"): "ZeroDivisionError: division by zero",
        call("fail", how="exit"): "SystemExit",
        call("fail", how="sleep"): "fail gave no answer in 1 s.",
        call("fail", how="spin"): "fail gave no answer in 1 s.",
        call("fail", how="crash"): "fail crashed its process (exit status 3).",
        call("subtract"): "There is no tool subtract. Use one of: add, fail.",
        call("add"): "add needs the argument a.",
        call("add", a=1, c=2): "add has no argument c. It takes: a, b.",
        call("add", a="one"): "Argument a of add: Input should be a valid integer",
        call("add", a=float("nan")): "not valid JSON",
        call("add", a="\ud800"): "not valid JSON",
        '<tool_call>{"name": "add", "arguments": [1]}</tool_call>': "must be an object",
        "<tool_call>7</tool_call>": "must be an object with",
        "<tool_call>{name: add}</tool_call>": "not valid JSON",
    }
    *errors, coerced, replaced, unclosed = stage.results(
        *cases, call("add", a="7"), call("fail", how="surrogate"), '<tool_call>{"name": "add"'
    )
    for error, expected in zip([*errors, unclosed], [*cases.values(), "not valid JSON"], strict=True):
        assert error.startswith("{'error': ") and expected in error
    assert (coerced, replaced) == ("7", "a?")


def test_a_string_that_holds_the_closing_tag_reaches_the_tool_whole(theatre):
    text = " a</tool_call>\n<tool_call>b\n"
    assert theatre([kit.echo]).results(call("echo", text=text), call("echo", text="c")) == [text, "c"]


def test_a_template_that_wants_call_ids_of_nine_characters(theatre):
    stage = theatre([kit.add], chat=kit.MISTRAL_TEMPLATE)
    asks = '[TOOL_CALLS] [{"name": "add", "arguments": {"a": 1}%s}]' + END
    group = stage.play(asks % ', "id": "a1b2c3d4e"', asks % "", asks % "", " One." + END)
    episode = group.completions[0].episode
    ids = [message["tool_calls"][0]["id"] for message in episode.messages[:-1:2]]
    assert ids[0] == "a1b2c3d4e" and len(set(ids)) == 3
    assert [message["tool_call_id"] for message in episode.messages[1::2]] == ids
    for text in (group.completions[0].text, stage.tokenizer.decode(rendered(stage, episode, [kit.add]))):
        assert all(f'{{"content": 1, "call_id": "{each}"}}' in text for each in ids)


@pytest.mark.parametrize("cut", [9, 38])
def test_a_turn_that_the_prompt_began_is_read_whole(theatre, cut):
    first = f"Let me see.\n{call('add', a=2)}"
    row = {"prompt": [*QUESTION, {"role": "assistant", "content": first[:cut]}]}
    stage, instance = theatre(factory=kit.Counter, row=row), kit.Counter()
    group = stage.play(first[cut:] + END, "Two." + END)
    [completion] = group.completions
    episode = completion.episode
    assert episode.prompt == [{"role": "user", "content": f"Go. Reach {episode.environment['target']}."}]
    assert [message["content"] for message in episode.messages] == ["Let me see.", "2", "Two."]
    assert group.prompt.token_ids + completion.token_ids.tolist() == rendered(
        stage, episode, [instance.add, instance.jam]
    )
    assert (
        stage.tokenizer.decode(completion.of_sampled(completion.token_ids)) == f"{first[cut:]}{END}Two.{END}"
    )


def test_a_call_in_reasoning_that_the_prompt_began_is_not_made(theatre):
    row = {"prompt": [*QUESTION, {"role": "assistant", "content": "<think>\nI could "}]}
    stage = theatre([kit.add], chat="qwen3", row=row)
    assert stage.play(call("add", a=1) + END).completions[0].episode.tool_calls == 0


def test_limits_on_turns_and_tokens(theatre):
    stage = theatre([kit.add, kit.fail], max_tool_calling_iterations=2, lengths=(8000, 500))
    line = call("add", a=1) + END
    looping = stage.play(line, line, line).completions[0]
    assert [message["role"] for message in looping.episode.messages] == ["assistant", "tool"] * 2 + [
        "assistant"
    ]
    assert (looping.finish_reason, looping.episode.tool_calls) == ("stop", 2)
    flooded = stage.play(call("fail", how="flood") + END).completions[0]
    assert flooded.finish_reason == "length" and len(flooded.episode.messages) == 1
    assert flooded.sampled.tolist() == list(range(len(flooded.token_ids)))
    cut = stage.play(line, call("add", a=2) + "x" * 500).completions[0]
    assert (cut.finish_reason, len(cut.token_ids), cut.episode.tool_calls) == ("length", 500, 1)


def test_an_environment_as_trl_writes_it_and_what_reward_functions_see(theatre):
    def seen(prompts, completions, environments, log_extra, **_):
        log_extra(
            "seen",
            [
                [p, c, e.total, hasattr(e, "clock")]
                for p, c, e in zip(prompts, completions, environments, strict=True)
            ],
        )
        return [0.0] * len(prompts)

    stage = theatre(
        factory=kit.Counter, row={"prompt": "Go.", "start": 4, "answer": "Nine"}, max_concurrency=3
    )
    group = stage.play(call("add", a=2) + END, call("add", a=3) + END, "Nine" + END, size=3)
    with Scorer(["exact_match", seen, *stage.toolbox.rewards]) as scorer:
        scorer.score([group], TrainerState(0, 0, 0))
    instance, episode = kit.Counter(), group.completions[0].episode
    target = episode.environment["target"]
    prompt = [{"role": "user", "content": f"Go. Reach {target}."}]
    for each in group.completions:  # a group shares its task, and no state
        assert group.prompt.token_ids + each.token_ids.tolist() == rendered(
            stage, episode, [instance.add, instance.jam]
        )
        assert each.scores == {"exact_match": 1, "seen": 0, "Counter": 9 / target}
        assert each.extras["seen"] == [prompt, episode.messages, 9, False]
        assert each.sampled[0] == 0
    targets = [stage.play(END, draw=draw).completions[0].episode.environment["target"] for draw in range(4)]
    assert targets[0] == target and len(set(targets)) > 1


def test_an_environment_that_a_call_kills_is_as_it_was_before_the_call(theatre):
    results = theatre(factory=kit.Counter).results(call("add", a=2), call("jam"), call("add", a=3))
    assert results == ["2", "{'error': 'jam crashed its process (exit status 1).'}", "5"]


def test_episodes_of_a_group_may_get_different_prompts_and_one_that_cannot_be_rebuilt_has_failed(
    theatre, caplog
):
    stage, instance = theatre(factory=kit.Fickle), kit.Fickle()
    sound = stage.play("Hi" + END, size=2)
    for each in sound.completions:
        assert each.after(sound.prompt) + each.token_ids.tolist() == rendered(
            stage, each.episode, [instance.add, instance.jam]
        )
        assert stage.tokenizer.decode(each.of_sampled(each.token_ids)) == "Hi" + END
    broken = stage.play(call("jam") + END, END, size=2)
    with Scorer(stage.toolbox.rewards) as scorer:
        scorer.score([broken, sound], TrainerState(0, 0, 0))
    assert [(each.reward, each.failed) for each in broken.completions + sound.completions] == [
        (0, True)
    ] * 2 + [(0, False)] * 2
    assert "played again" in caplog.text and "dataset, index 0" in caplog.text


def test_an_environment_that_talks_needs_no_tools_in_the_template(theatre):
    stage = theatre(factory=kit.Quiz, chat="smollm2", max_tool_calling_iterations=2)
    for guesses in ("57", "123"):  # it ends the first, and the limit ends the second
        group = stage.play(*(guess + END for guess in guesses))
        [completion] = group.completions
        assert [message["content"] for message in completion.episode.messages] == "|Higher.|".join(
            guesses
        ).split("|")
        assert completion.episode.environment == {"heard": list(guesses)}
        assert group.prompt.token_ids + completion.token_ids.tolist() == rendered(stage, completion.episode)


def test_a_fault_in_the_environments_own_methods_names_the_row(theatre):
    class Faulty:
        def reset(self, prompt):
            self.turn = None
            return {"raise": lambda: {}["key"], "hang": lambda: time.sleep(600)}[prompt[0]["content"]]()

    with pytest.raises(
        InputError, match=r"Faulty.reset on dataset, index 0: it raised KeyError.*test_episodes.py"
    ):
        theatre(factory=Faulty, row={"prompt": "raise"}).play()
    with pytest.raises(RunError, match=r"dataset, index 0: its reset gave no answer in 0.1 s, twice"):
        theatre(factory=Faulty, row={"prompt": "hang"}, timeout_s=0.1).play()


def test_closures_and_partials_are_tools_too(theatre):
    lock = threading.Lock()  # which can't be pickled

    def locked() -> str:
        """Says."""
        return str(lock.locked())

    assert theatre([locked, partial(kit.add, b=10)]).results(call("locked"), call("add", a=1)) == [
        "False",
        "11",
    ]


def test_a_slow_tool_holds_up_neither_the_caller_nor_with_overlap_other_episodes(theatre):
    stage = theatre([kit.fail], timeout_s=600)
    stage.lines, stage.requests = iter([call("fail", how="sleep") + END, "Hi" + END]), []
    with closing(EpisodeRunner(stage.toolbox.episodes, stage, overlaps=True)) as runner:
        runner.submit({"slow": EpisodeRequest(stage.prompt, (0, 0), Sampling())})
        while not stage.requests:
            runner.poll(["slow"], 1)
        runner.submit({"quick": EpisodeRequest(stage.prompt, (0, 1), Sampling())})
        while not (finished := runner.poll(["slow", "quick"], 1)):
            pass
    assert list(finished) == ["quick"]


def test_an_episode_that_has_ended_is_given_while_others_take_their_turns_and_its_session_ends(theatre):
    stage = theatre([kit.add])
    stage.lines, stage.requests, answer, ended = iter(["Hi" + END] * 2), [], stage.poll, []
    stage.poll, stage.cancel = lambda ids, passes: answer({0} & ids, passes) if 0 in ids else {}, ended.extend
    with closing(EpisodeRunner(stage.toolbox.episodes, stage, overlaps=False)) as runner:
        runner.submit({index: EpisodeRequest(stage.prompt, (0, index), Sampling()) for index in (0, 1)})
        while not (finished := runner.poll([0, 1], 1)):
            pass
        assert (list(finished), list(stage.unanswered)) == ([0], [1])
        stage.poll = answer
        while not runner.poll([1], 1):
            pass
        assert ended == [each.session for each in stage.requests] == [0, 1]


@pytest.mark.parametrize("overlaps", [False, True])
def test_an_episode_that_has_ended_waits_for_no_pass_of_the_others(theatre, overlaps):
    def poll(request_ids, passes):
        asked.append(passes)
        return answer({0}, passes) if 0 in request_ids and 1 in request_ids else {}

    stage = theatre([kit.add])
    stage.lines, stage.requests, answer, asked = iter(["Hi" + END]), [], stage.poll, []
    stage.poll = poll
    with closing(EpisodeRunner(stage.toolbox.episodes, stage, overlaps=overlaps)) as runner:
        runner.submit({index: EpisodeRequest(stage.prompt, (0, index), Sampling()) for index in (0, 1)})
        while not runner.poll([0, 1], 32):
            pass
    assert (asked[0], asked[-1]) == (32, 0)


def test_cancelled_episodes_give_their_environments_and_their_turns_back(theatre):
    stage = theatre(factory=kit.Counter, max_concurrency=2)
    stage.poll, left = lambda *_: {}, {0, 1, 2, 3, 4}
    with closing(EpisodeRunner(stage.toolbox.episodes, stage, overlaps=False)) as runner:
        runner.submit({index: EpisodeRequest(stage.prompt, (0, index), Sampling()) for index in left})
        for expected in ({0, 1}, {2, 3}, {4}):
            while not stage.unanswered:
                assert runner.poll(left, 1) == {}
            assert stage.unanswered.keys() == expected
            runner.cancel(expected)
            left -= expected
    assert not stage.unanswered


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"tools": [kit.add], "chat": "smollm2"}, "the chat template ignores `tools`.*model.chat_template"),
        ({"tools": [kit.add], "chat": "lfm2_2_5"}, r"\[probe\(text=.*response_template"),
        ({"tools": [kit.add], "row": {"tools": "[]"}}, 'has a "tools" column'),
        ({"tools": [kit.add], "lengths": (300, 9)}, "data.max_length=300 leaves no row"),
        ({"tools": [kit.undocumented]}, '"undocumented" can\'t be described.*no docstring'),
        ({"tools": [kit.calls]}, r'episodes.tools\[0\], "calls": "completions" of calls has no type hint'),
        ({"tools": [f"{kit.__file__}:ad"]}, 'has no function "ad".*Did you mean "add"'),
        ({"tools": [lambda: 1]}, "Write it with def"),
        ({"tools": [7]}, r"tools\[0\] is 7"),
        ({"tools": [kit.add], "factory": kit.Counter}, "two tools are called add"),
        ({"factory": dict}, "dict has no method reset"),
        ({"timeout_s": 5}, "episodes.timeout_s has no effect without tools"),
    ],
)
def test_what_cannot_work_is_refused_at_the_start(theatre, given, message):
    with pytest.raises(InputError, match=message):
        theatre(**given)


def test_rows_whose_tools_the_template_ignores_are_refused(theatre):
    row = {"tools": [{"type": "function", "function": {"name": "add"}}]}
    theatre(row=row)
    with pytest.raises(InputError, match='"tools", which the chat template leaves out'):
        theatre(row=row, chat="smollm2")


def test_a_tool_runs_the_models_program_in_isolation(theatre):
    def python(code: str) -> str:
        """Runs a program.

        Args:
            code: The program.
        """
        result = syncline.run_python(code, seconds=0.3)
        return result.limit or result.stdout

    calls = [call("python", code=code) for code in ("print(6 * 7)", "while True: pass")]
    assert theatre([python]).results(*calls) == ["42\n", "time"]

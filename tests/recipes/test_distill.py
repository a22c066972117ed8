"""Whole runs of distillation, against TRL's trainer and against stock transformers."""

import json
import shutil

import datasets
import pytest
import torch
import transformers
import trl

import syncline
from syncline.config.load import load_config
from syncline.recipes.commands import evaluate
from tests import stock, tiny
from tests.episodes.agents import kit
from tests.recipes.lessons import ROWS, offline_config
from tests.recipes.runs import train
from tests.recipes.trl_runs import PLAIN

pytestmark = pytest.mark.usefixtures("reused_ranks", "no_report")


@pytest.fixture(scope="module")
def student(tiny_model):
    return tiny_model(num_hidden_layers=2)


@pytest.fixture(scope="module")
def teacher(tiny_model):
    return tiny_model("qwen3", num_hidden_layers=2, hidden_size=36)


@pytest.fixture
def config(run_config, student, teacher):
    keys = [f"model={student}", f"roles.teacher.model={teacher}", "algorithm.name=distill", "rewards=[]"]
    keys += ["max_steps=2", "algorithm.num_generations=2", "rollout.max_completion_length=6"]
    return lambda *overrides, name="run": run_config(name, *keys, *overrides)


def mean_divergence(model, teacher, samples, *settings):
    parts = [
        stock.divergences(model, teacher, s["prompt_ids"], s["completion_ids"], *settings) for s in samples
    ]
    return torch.cat(parts).mean()


def assert_update(config, model):
    start = stock.weights(stock.load(config.model.path))
    stock.assert_same_update(tiny.final_weights(config), stock.weights(model), start)


@pytest.mark.parametrize(
    ("keys", "beta"),
    [
        ("", 1.0),
        ("algorithm.divergence=forward_kl", 0.0),
        ("algorithm.divergence=jsd algorithm.jsd_weight=0.2", 0.2),
    ],
)
def test_updates_equal_trl(config, student, teacher, keys, beta):
    ours = train(config("rollout.temperature=0.8", *keys.split()))
    samples = tiny.read_log(ours, "samples")
    rows, completions = [tiny.ROWS[s["row"]] for s in samples], (s["completion_ids"] for s in samples)
    arguments = trl.DistillationConfig(
        output_dir=f"{ours.output_dir}-trl",
        optim="sgd",
        learning_rate=0.1,
        max_grad_norm=0,
        per_device_train_batch_size=6,
        shuffle_dataset=False,
        max_steps=2,
        beta=beta,
        temperature=0.8,
        **PLAIN,
    )
    model, tokenizer = stock.load(student), transformers.AutoTokenizer.from_pretrained(student)
    trainer = trl.DistillationTrainer(
        model, stock.load(teacher), arguments, datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer._generate_single_turn = lambda prompts, *_: [next(completions) for _ in prompts]
    trainer.train()
    assert_update(ours, model)
    for line, theirs in zip(tiny.step_metrics(ours), trainer.state.log_history[:-1], strict=True):
        assert line["loss"] == pytest.approx(theirs["loss"], rel=1e-4)
        assert line["divergence"] == pytest.approx(theirs["loss"], rel=1e-4)
        assert line["policy_entropy"] == pytest.approx(theirs["entropy"], rel=1e-4)
        assert not [name for name in line if "reward" in name or "clip_ratio/" in name]


def test_beside_a_reward_it_adds_its_mean_to_the_loss_of_grpo(config, student, teacher):
    keys = "algorithm.loss_type=grpo algorithm.distill_coef=0.4 algorithm.num_generations=3 max_steps=1"

    def by_row(completion_ids, prompts, **_):  # the first group has no advantage, and is still taught
        return [
            sum(ids) % 5 * (p[1]["content"] != "Hi") for ids, p in zip(completion_ids, prompts, strict=True)
        ]

    ours = train(config(*keys.split(), "data.shuffle=false"), rewards=[by_row])
    samples, model = tiny.read_log(ours, "samples"), stock.load(student)
    assert {bool(sample["advantage"]) for sample in samples} == {True, False}
    terms = [
        -s["advantage"] * stock.logprobs(model, s["prompt_ids"], s["completion_ids"]).mean() for s in samples
    ]
    divergence = mean_divergence(model, stock.load(teacher), samples, "reverse_kl")
    (sum(terms) / len(terms) + 0.4 * divergence).backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_update(ours, model)
    assert tiny.step_metrics(ours)[0]["divergence"] == pytest.approx(divergence.item(), rel=1e-4)


def test_an_agents_single_episodes_are_taught_and_its_score_is_only_measured(config, student, teacher):
    def agent(base_url, api_key):
        return len(kit.ask(base_url, api_key, "Hi"))

    keys = (
        "algorithm.num_generations=1 max_steps=1 sync.every=2"  # the last would call for importance weights
    )
    ours, model = train(config(*keys.split()), agent=agent), stock.load(student)
    mean_divergence(model, stock.load(teacher), tiny.read_log(ours, "samples"), "reverse_kl").backward()
    torch.optim.SGD(model.parameters(), 0.1).step()
    assert_update(ours, model)
    [line] = tiny.step_metrics(ours)
    assert line["reward"] > 0 and "sampling/effective_sample_size" not in line


def test_given_completions_are_taught_and_evaluated(student, teacher, tmp_path):
    keys = (
        f"algorithm.on_policy=false algorithm.divergence=forward_kl roles.teacher.model={teacher} max_steps=1"
    )
    ours = train(offline_config(student, tmp_path / "run", "distill", *keys.split(), rows=ROWS["sft"]))
    tokenizer, samples = transformers.AutoTokenizer.from_pretrained(student), []
    for row in ROWS["sft"]:
        prompt = tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]
        answer = tokenizer.encode(row["completion"][0]["content"] + "<|im_end|>")
        samples.append({"prompt_ids": prompt, "completion_ids": answer})
    model, taught_by = stock.load(student), stock.load(teacher)
    mean_divergence(model, taught_by, samples[:3], "forward_kl").backward()
    assert torch.nn.utils.clip_grad_norm_(model.parameters(), 5)
    torch.optim.SGD(model.parameters(), 0.02).step()
    assert_update(ours, model)
    expected = mean_divergence(model, taught_by, samples, "forward_kl").item()
    assert tiny.read_log(ours, "metrics")[-1]["eval/divergence"] == pytest.approx(expected, rel=1e-4)


def test_a_resume_on_other_layouts_and_eval_give_the_same_figures(config, student, tmp_path):
    keys = [
        f"data.eval={tmp_path / 'train.jsonl'}",
        "eval.temperature=1",
        "lora={rank: 3}",
        "optimizer.learning_rate=1",
    ]
    keys.append(f"rewards=[{{name: '{tiny.REWARDS}:letters', weight: 0}}]")
    whole = train(config(*keys, name="whole"))
    train(config(*keys, "max_steps=1"))
    resumed = train(config(*keys, "trainer.tp=2", "roles.teacher.trainer.pp=2"))
    first, *_, last = tiny.read_log(whole, "metrics")
    assert last["eval/divergence"] < first["eval/divergence"]
    assert last["eval/rewards/letters/mean"] > 0
    torch.testing.assert_close(tiny.final_weights(resumed), tiny.final_weights(whole), rtol=0, atol=1e-5)
    found = evaluate(load_config(whole, [f"model={whole.output_dir}/final", "lora=null"]), 0)
    for line in (found, tiny.read_log(resumed, "metrics")[-1]):
        assert line["eval/divergence"] == pytest.approx(last["eval/divergence"], rel=1e-4)


def test_a_resume_keeps_the_teachers_commit_on_the_hub(config, hub, student, teacher):
    commits = []
    for steps, latest in enumerate([teacher, student], 1):
        commits.append(hub.commit_model({path.name: path.read_bytes() for path in latest.iterdir()}))
        run = train(config("roles.teacher.model=owner/model", f"max_steps={steps}"))
    assert load_config(f"{run.output_dir}/config.yaml").roles.teacher.model.revision == commits[0]


def retokenised(model, folder, change):
    shutil.copytree(model, folder)
    settings = json.loads((folder / "tokenizer.json").read_text())
    change(settings["model"]["vocab"])
    (folder / "tokenizer.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda vocab: vocab.update(a=vocab["b"], b=vocab["a"]),
            "The student has 'a' as id 67, and the teacher",
        ),
        (lambda vocab: vocab.update(ab=len(vocab)), "The teacher has 'ab' as id 259, and the student"),
    ],
)
def test_a_teacher_whose_tokens_differ_is_refused(config, teacher, tmp_path, change, message):
    other = retokenised(teacher, tmp_path / "other", change)
    with pytest.raises(syncline.InputError, match=f"roles.teacher.model: the tokens .* differ .* {message}"):
        syncline.train(config(f"roles.teacher.model={other}"))


def test_a_teacher_with_fewer_rows_than_the_student_is_refused(config, tiny_model):
    padded = tiny_model(num_hidden_layers=1, vocab_size=264)
    with pytest.raises(
        syncline.InputError, match=r"roles\.teacher\.model: .* vocab_size of 259, .* over 264 ids"
    ):
        syncline.train(config(f"model={padded}"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("roles.teacher=null", "needs a teacher. Set roles.teacher.model"),
        ("algorithm.name=grpo", "roles.teacher has no effect with algorithm.name=grpo"),
        ("algorithm.jsd_weight=0.3", "jsd_weight has no effect with algorithm.divergence=reverse_kl"),
        ("algorithm.divergence=jsd algorithm.jsd_weight=1", "for 1 reverse_kl"),
        (
            "algorithm.beta=0.5",
            "no rewards to learn from. Remove it. For TRL's beta, set algorithm.divergence",
        ),
        ("algorithm.distill_coef=2", "algorithm.distill_coef has no effect in distillation with no rewards"),
        (
            "driver.dynamic_sampling=true",
            "driver.dynamic_sampling has no effect in distillation with no rewards",
        ),
        ("rewards=[exact_match] algorithm.num_generations=1", "rewards teach by comparing"),
        ("roles.teacher.trainer.dp=9999", "9,999 ranks, over the limit of .* on this machine"),
        ("algorithm.on_policy=false", "have no effect with algorithm.on_policy=false"),
        ("model.add_tokens=[<a>]", "The student has '<a>' as id 259, and the teacher doesn't"),
        ("model.add_tokens=[<a>] roles.teacher.model.add_tokens=[<a>]", "its add_tokens is of no use"),
        ("roles.teacher.model.eos_token=a", "its eos_token is of no use"),
    ],
)
def test_what_cannot_work_is_refused_by_name(config, keys, message):
    with pytest.raises(syncline.InputError, match=message):
        syncline.train(config(*keys.split()))

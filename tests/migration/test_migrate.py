import dataclasses
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import syncline
from syncline.config.foreign.table import TABLE, TRL, VERL, is_ours
from syncline.config.keys import all_keys, dotted
from syncline.config.load import load_config
from syncline.config.schema import Config
from syncline.errors import InputError
from syncline.migration.migrate import migrate
from syncline.migration.page import page, warnings
from syncline.rewards.builtin import BUILT_IN

TRL_BASE = "model_name_or_path: a/model\ndataset_name: a/rows\n"
VERL_BASE = "actor_rollout_ref.model.path: a/model\ndata.train_files: train.parquet\n"
GRPO = VERL_BASE + "algorithm.adv_estimator: grpo\nactor_rollout_ref.rollout.n: 4\n"
RECIPE = """
model_name_or_path: a/model
dataset_name: a/rows
dataset_prompt_column: problem
system_prompt: "Think:\\n# first's 步"
reward_funcs: [accuracy, format, tag_count]
reward_weights: [2, 1, 0.5]
per_device_train_batch_size: 2
gradient_accumulation_steps: 2
num_generations: 2
max_prompt_length: 100
max_completion_length: 4
lr_scheduler_type: cosine_with_min_lr
lr_scheduler_kwargs: {min_lr_rate: 0.1}
warmup_ratio: 0.1
max_steps: 1
use_vllm: true
push_to_hub: true
hub_model_id: author/model
min_p: 0.1
mine: {own: 1}
"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def translated(text, **options):
    """The translation, whose page must load, and must have each key as the source of a value or in a list."""
    Path("theirs.yaml").write_text(text)
    translation = migrate("theirs.yaml", **options)
    Path("ours.yaml").write_text(printed := page(translation, "theirs.yaml"))
    assert all(key in printed or key in translation.settings for key in translation.given)
    return translation


def migrated(text, *overrides, **options):
    translated(text, **options)
    return load_config("ours.yaml", overrides)


def at(config, key):
    value = config.stored()
    for part in key.split("."):
        value = value[int(part) if part.isdigit() else part]
    return json.loads(json.dumps(value).replace(f"{Path.cwd()}/", ""))


def differing(text, **options):
    return {key for key, omission in translated(text, **options).omissions().items() if omission.matters}


def test_every_target_of_the_table_is_in_the_schema_and_no_name_has_two_rows():
    keys = set(map(dotted, all_keys(Config)))
    for framework in TABLE:
        targets = {row.ours for row in framework.rows if row.ours}
        assert {
            key for key in targets - keys if not (key.startswith("data.columns.") and is_ours(key))
        } == set()
        names = [name for row in framework.rows for name in row.names]
        assert len(names) == len(set(names))


@pytest.mark.parametrize(
    ("algorithm", "kind"),
    {
        "sft": "SFT",
        "dpo": "DPO",
        "kto": "KTO",
        "grpo": "GRPO",
        "rloo": "RLOO",
        "reward_model": "Reward",
    }.items(),
)
def test_a_silent_file_means_what_trl_s_defaults_do(algorithm, kind):
    import trl

    fields = [
        field for each in (f"{kind}Config", "ModelConfig") for field in dataclasses.fields(getattr(trl, each))
    ]
    defaults = {
        field.name: field.default_factory() if field.default is dataclasses.MISSING else field.default
        for field in fields
    }
    assert [name for name in defaults if not (TRL.row(name) or TRL.row(f"{name}.any"))] == []
    base = {**yaml.safe_load(TRL_BASE), "use_peft": True}
    silent = migrated(yaml.safe_dump(base), algorithm=algorithm).stored()
    written = migrated(json.dumps(defaults | base, default=str), algorithm=algorithm).stored()
    for config in (silent, written):  # those that docs/migrating.md says stay ours
        (
            config["checkpoint"].pop("every"),
            config["algorithm"].pop("off_policy_correction"),
            config.pop("output_dir"),
        )
        config["algorithm"]["loss_type"] = re.findall(r"\w+", str(config["algorithm"]["loss_type"]))
    assert silent == written


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        (
            "packing: false",
            {"gpus": 4},
            {"algorithm.name": "sft", "batch_size": 32, "trainer.dp": 4, "epochs": 3},
        ),
        ("max_length: null", {}, {"data.max_length": None, "seed": 42, "optimizer.schedule": "linear"}),
        (
            "beta: 0.2\nrpo_alpha: 0.5",
            {},
            {"algorithm.loss_type": ["sigmoid", "sft"], "algorithm.loss_weights": [1, 0.5]},
        ),
        ("beta: 0.2\noutput_dir: a-kto", {}, {"algorithm.name": "kto", "algorithm.beta": 0.2}),
        ("lora_task_type: SEQ_CLS\nuse_peft: yes", {}, {"algorithm.name": "reward_model", "lora.alpha": 32}),
        ("max_seq_length: 9\nbeta: 0.2", {}, {"algorithm.name": "dpo"}),
        ("packing: true\nmax_new_tokens: 9", {}, {"algorithm.name": "sft"}),
        ("num_generations: 4\nbeta: 0.2\nmax_new_tokens: 9", {}, {"algorithm.name": "grpo"}),
        ("beta: 0.2\noutput_dir: online-dpo", {}, {"algorithm.name": "online_dpo"}),
        ("max_grad_norm: null", {}, {"optimizer.max_grad_norm": None}),
        ("sft_model_path: a/sft", {}, {"model.path": "a/sft", "roles.reference": None}),
        (
            "rloo_k: 4\nwarmup_steps: 3\nsave_steps: 5",
            {},
            {"algorithm.num_iterations": 4, "optimizer.warmup_steps": 12, "checkpoint.every": 20},
        ),
        (
            "eval_strategy: epoch\nearly_stopping_patience: 3\nearly_stopping_threshold: 0.5",
            {},
            {"eval.early_stopping": {"metric": "eval/loss", "mode": "min", "patience": 3, "threshold": 0.5}},
        ),
        (
            "dataset_mixer: {a/b: 0, a/c: 1}\ndataset_configs: [x, y]\ndataset_splits: [train]",
            {},
            {"data.train": "a/c:y"},
        ),
        (
            "datasets: [{id: a/b, weight: 0.2}, {id: a/c, split: 'x[:50]'}]\ntest_split_size: 0.2\ndo_eval: true",
            {},
            {"data.eval.0.path": "a/b@train[:4%]", "data.eval.1.path": "a/c@x[:10]"},
        ),
        ("datasets: [{path: json, data_files: {train: a.json, test: b.json}}]", {}, {"data.train": "a.json"}),
        ("lora_r: 4", {}, {"lora": None}),
        (
            "num_generations: 4\ngradient_accumulation_steps: 2\nsteps_per_generation: 6",
            {"gpus": 2},
            {"batch_size": 8 * 2 * 6 // 4, "algorithm.num_minibatches": 3},
        ),
        (
            "num_generations: 4\ngradient_accumulation_steps: 4\ngeneration_batch_size: 8",
            {},
            {"batch_size": 8, "algorithm.num_minibatches": 1},
        ),
        (
            "normalize_advantages: true",
            {},
            {"algorithm.name": "rloo", "algorithm.beta": 0.05, "batch_size": 4},
        ),
        (
            "total_episodes: 80\nnum_mini_batches: 2\nreward_model_path: a/rm\nvf_coef: 0.1",
            {},
            {
                "batch_size": 8 * 2,
                "max_steps": 5 * 2 * 4,
                "algorithm.vf_coef": 1,
                "roles.critic.model.path": "a/rm",
                "algorithm.beta": 0.05,
            },
        ),
        (
            "teacher_model_name_or_path: a/big\nbeta: 0.3",
            {},
            {"algorithm.divergence": "jsd", "algorithm.jsd_weight": 0.3, "algorithm.beta": 0},
        ),
        ("teacher_model_name_or_path: a/big\nlmbda: 0", {}, {"algorithm.on_policy": False}),
        ("lr_scheduler_type: constant\nwarmup_steps: 9", {}, {"optimizer.warmup_steps": 0}),
        (
            "warmup_steps: 0.25\nsave_strategy: epoch",
            {},
            {"optimizer.warmup_ratio": 0.25, "checkpoint.every": "epoch"},
        ),
        (
            "reward_funcs: [cosine, mine.rewards.f]\ncosine_max_len: 9\neval_strategy: epoch\ntemperature: 0.5",
            {},
            {
                "rewards.0.name": "open_r1.rewards:get_cosine_scaled_reward",
                "rewards.0.args.max_len": 9,
                "rewards.0.args.min_value_wrong": 0,
                "rewards.1.name": "mine.rewards:f",
                "data.eval": "a/rows@test",
                "eval.temperature": 0.5,
                "eval.num_generations": 8,
            },
        ),
        (
            "datasets: [{path: a/b, name: c, fraction: 3}, {path: json, data_files: d.jsonl, fraction: 1}]",
            {},
            {"data.train.0.path": "a/b:c", "data.train.0.weight": 3, "data.train.1.path": "d.jsonl"},
        ),
        (
            "dataset_mixture: {datasets: [{id: a/b, weight: 0.25}, {id: a/c}], test_split_size: 9}\ndo_eval: true",
            {},
            {
                "data.train.0.path": "a/b@train[:25%]",
                "data.train.0.weight": None,
                "data.eval.1.path": "a/c@train[:5]",
            },
        ),
        (
            "dataset_mixer: {a/b: 0.5}\ndataset_splits: [train_x, test_x]\ndo_eval: true",
            {},
            {"data.train": "a/b@train_x[:50%]", "data.eval": "a/b@test_x"},
        ),
    ],
)
def test_trl_s_meaning_is_carried(text, options, expected):
    config = migrated(TRL_BASE + text, **options)
    assert {key: at(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (
            VERL_BASE,
            {
                "algorithm.name": "ppo",
                "algorithm.lam": 1,
                "algorithm.num_generations": 1,
                "algorithm.num_minibatches": 4,
                "algorithm.beta": 0,
                "optimizer.weight_decay": 0.01,
                "roles.critic.optimizer.learning_rate": 1e-5,
            },
        ),
        (
            VERL_BASE + "algorithm: {use_kl_in_reward: true, kl_ctrl: {kl_coef: 0.02}}",
            {"algorithm.beta": 0.02},
        ),
        (
            GRPO
            + "data.val_files: [a/test.parquet, b/test.parquet]\ndata.seed: ${actor_rollout_ref.rollout.n}",
            {"data.eval.0.name": "a-test", "data.eval.1.name": "b-test", "seed": 4},
        ),
        (
            GRPO + "defaults: [ppo_trainer]\nactor_rollout_ref.actor.clip_ratio: 0.1",
            {"algorithm.epsilon": 0.2},
        ),
        (
            "model.path: a/model\noptim: {lr_scheduler_type: constant, lr_scheduler: cosine}",
            {"optimizer.schedule": "cosine"},
        ),
        (
            "defaults: [{engine@engine: fsdp}, {optim@optim: fsdp}]\nmodel.path: a/model",
            {"optimizer.schedule": "constant", "optimizer.warmup_ratio": 0, "optimizer.learning_rate": 1e-3},
        ),
        (GRPO + "trainer.test_freq: 5", {"eval.every": None}),
        (GRPO + "actor_rollout_ref.actor.kl_loss_coef: 0.3", {"algorithm.beta": 0, "algorithm.delta": 3}),
        (
            GRPO + "actor_rollout_ref.actor: {use_kl_loss: true, loss_agg_mode: seq-mean-token-mean}",
            {
                "algorithm.beta": 0.001,
                "algorithm.use_bias_correction_kl": False,
                "algorithm.loss_type": "grpo",
            },
        ),
        (
            GRPO
            + "actor_rollout_ref.actor: {ppo_mini_batch_size: 4, ppo_epochs: 2, optim: {lr_warmup_steps: 2}}\n"
            "data: {train_batch_size: 12, max_prompt_length: 9, val_files: test.parquet}\n"
            "trainer: {total_training_steps: 10, save_freq: 5, test_freq: 3}",
            {
                "max_steps": 60,
                "checkpoint.every": 30,
                "eval.every": 18,
                "optimizer.warmup_steps": 12,
                "data.max_length": 521,
            },
        ),
        (
            GRPO
            + "actor_rollout_ref.actor: {clip_ratio: 0.1, clip_ratio_high: 0.3, policy_loss: {loss_mode: gspo}}",
            {
                "algorithm.epsilon": 0.1,
                "algorithm.epsilon_high": 0.3,
                "algorithm.importance_sampling_level": "sequence",
                "algorithm.loss_type": "grpo",
            },
        ),
        (
            GRPO + "actor_rollout_ref: {model: {lora_rank: 8}, actor: {ulysses_sequence_parallel_size: 2}}\n"
            "trainer: {n_gpus_per_node: 4, nnodes: 2}",
            {"lora.rank": 8, "lora.alpha": 16, "trainer.dp": 4, "trainer.cp": 2, "cluster.backend": "ray"},
        ),
        (
            GRPO + "custom_reward_function: {path: f.py, reward_kwargs: {key: '${oc.env:KEY}'}}",
            {"rewards.0.name": "f.py:compute_score", "rewards.0.args": {"key": "${KEY}"}},
        ),
        (
            "model: {partial_pretrain: a/model}\ndata: {prompt_key: extra, prompt_dict_keys: [q]}",
            {
                "algorithm.name": "sft",
                "data.columns": {"prompt": "extra.q", "completion": "answer"},
                "epochs": 4,
            },
        ),
    ],
)
def test_verl_s_meaning_is_carried(text, expected):
    config = migrated(text)
    assert {key: at(config, key) for key in expected} == expected


@pytest.mark.parametrize(
    ("text", "keys"),
    [
        (RECIPE, "push_to_hub min_p mine.own"),
        (TRL_BASE + "beta: 0.1\nloss_type: kto_pair\nlabel_smoothing: 0.1\nlora_dropout: 0.1", "loss_type"),
        (TRL_BASE + "beta: 0.1\nlabel_smoothing: 0.1\nsystem_prompt: x", "label_smoothing system_prompt"),
        (TRL_BASE + "num_generations: 2\nmax_completion_length: null", "max_completion_length"),
        (TRL_BASE + "datasets: [{path: json, data_files: a.json, split: 'train[:9]'}]", "datasets.0.split"),
        (TRL_BASE + "eval_strategy: Steps", "eval_strategy"),
        (GRPO + "data.filter_overlong_prompts: true", "data.filter_overlong_prompts"),
        (
            TRL_BASE + "lr_scheduler_type: polynomial\noptim: adamw_8bit\nseed: x",
            "lr_scheduler_type optim seed",
        ),
        (TRL_BASE + "reward_funcs: [format, mine]\nreward_weights: [1]", "reward_funcs.1 reward_weights"),
        (VERL_BASE + "algorithm.adv_estimator: remax", "algorithm.adv_estimator"),
        (VERL_BASE + "actor_rollout_ref.actor.clip_ratio_c: 10", "actor_rollout_ref.actor.clip_ratio_c"),
        (
            GRPO + "algorithm.use_kl_in_reward: true\nactor_rollout_ref.actor.use_kl_loss: true",
            "algorithm.use_kl_in_reward",
        ),
        (
            GRPO + "data.train_batch_size: ${eval:'1+1'}\ndata.seed: ${oc.env:SEED}",
            "data.train_batch_size data.seed",
        ),
    ],
)
def test_what_changes_the_run_is_listed_as_such(text, keys):
    assert differing(text) == set(keys.split())


@pytest.mark.parametrize("value", ["x", -1, 0, 0.5, True, [], [[1], {"a": 1}], {"a": [1]}, 1e300, None])
def test_any_value_at_every_key_gives_a_config_that_loads(value):
    for framework, algorithm in ((TRL, "grpo"), (VERL, "ppo")):
        names = {row.names[0] for row in framework.rows if row.kind == "derived"} | {"seed", "data.seed"}
        translated(json.dumps(dict.fromkeys(sorted(names), value)), algorithm=algorithm)
        load_config("ours.yaml", ["model=a/model"])


def test_a_guess_among_trainers_is_a_warning():
    assert "For kto or" in "".join(warnings(translated(TRL_BASE + "beta: 0.1")))
    assert "--algorithm" not in "".join(warnings(translated(TRL_BASE + "packing: true")))


def test_gkd_s_rows_are_not_made_prompts_with_their_answers(tiny_model):
    text = TRL_BASE + "teacher_model_name_or_path: a/big\nlmbda: 1"
    assert "last answer" in "".join(translated(text).to_do)
    turns = [{"role": role, "content": "a"} for role in ("user", "assistant")]
    Path("rows.jsonl").write_text(json.dumps({"messages": turns}))
    model = tiny_model(num_hidden_layers=1)
    config = migrated(text, f"model={model}", f"roles.teacher.model={model}", "data.train=rows.jsonl")
    with pytest.raises(InputError, match="They end with an answer"):
        syncline.train(config)


def test_hydra_s_defaults_are_merged_in_order_and_interpolated():
    files = {
        "base/trainer.yaml": "defaults: [{engine: x}, {actor@actor_rollout_ref.actor: '${engine}'}, {data: small}]\n"
        "trainer: {total_epochs: 7, project_name: p}",
        "base/actor/dp.yaml": "defaults: [common, {../optim@optim: adam}]\nppo_epochs: ${oc.select:.none,3}",
        "base/actor/common.yaml": "ppo_epochs: 9\nppo_mini_batch_size: ${data.train_batch_size}",
        "base/engine/dp.yaml": "",
        "base/optim/adam.yaml": "lr: 1e-4",
        "base/data/small.yaml": "train_batch_size: 6\nmax_prompt_length: ${.train_batch_size}",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    config = migrated(
        "hydra: {searchpath: ['file://base']}\ndefaults: [trainer, gone, {override engine: dp}, _self_]\n"
        "actor_rollout_ref: {model: {path: a/model}}\ndata: {train_batch_size: 10}\n"
        "trainer:\n  default_local_dir: ${trainer.project_name}-${oc.env:UNSET,${data.max_response_length}}"
    )
    keys = "batch_size epochs algorithm.num_iterations algorithm.num_minibatches optimizer.learning_rate"
    assert [at(config, key) for key in f"{keys} data.max_length output_dir".split()] == [
        10,
        7,
        3,
        1,
        1e-4,
        522,
        "p-512",
    ]
    assert "No file was found for its defaults gone" in Path("ours.yaml").read_text()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (GRPO + "defaults: [theirs]", "32 levels"),
        (GRPO + "a: ${b}\nb: ${a}", "refer to itself"),
        (GRPO + "a0: x\n" + "".join(f"a{n + 1}: {f'${{a{n}}}' * 9}\n" for n in range(9)), "20,000 values"),
        (GRPO + "#" * 2**20, "over 1 MiB"),
        (TRL_BASE + "seed: !!python/name:os.getpid", "not valid YAML"),
        ("model: a/model\nbatch_size: 2", "syncline's already"),
        ("- a", "key: value"),
        ("base_model: a/model\nsequence_len: 9\nlora_r: 4", "for axolotl"),
        (TRL_BASE + "stage: kto\nfinetuning_type: lora", "for LLaMA-Factory"),
        ("defaults: [base]\ngkd: {lmbda: 0, beta: 0.5}", "such as gkd.lmbda"),
        (TRL_BASE + "beta: 0.1\noutput_dir: x-orpo", "ORPO, which isn't built in"),
    ],
    ids=lambda value: value[-16:],
)
def test_what_can_t_be_migrated_is_refused(text, message):
    with pytest.raises(InputError, match=message):
        translated(text)


def test_no_credential_is_shown_and_no_name_leaves_its_comment():
    Path("theirs.yaml").write_text(
        GRPO
        + 'wandb_api_key: swordfish-123\ntrainer.default_local_dir: ${wandb_api_key}\n"x\\nseed: 9\\u2028": 1\n'
        "custom_reward_function: {path: f.py, reward_kwargs: {api_key: opensesame, url: 'http://a:hunter22@b'}}"
    )
    translation = migrate("theirs.yaml")
    printed = page(translation, "theirs.yaml")
    assert not re.search("swordfish|opensesame|hunter22", "".join([printed, *warnings(translation)]))
    assert "seed" not in yaml.safe_load(printed) and "${NAME}" in printed


@pytest.mark.parametrize(
    "text",
    ["<think>\na\n</think>\n<answer>\nb\n</answer>", "<think>\n<think>\n\n</think>\n", "x\n</answer>", ""],
)
def test_the_patterns_for_tag_count_count_tags(text):
    rewards = migrated(TRL_BASE + "reward_funcs: [tag_count]").rewards
    score = sum(each.weight * BUILT_IN["regex"](**each.args)(text) for each in rewards)
    assert (
        score
        == sum(text.count(tag) == 1 for tag in ("<think>\n", "\n</think>\n", "\n<answer>\n", "\n</answer>"))
        / 4
    )


def test_the_command_prints_a_config_that_trains_and_imports_no_torch(tiny_model):
    Path("theirs.yaml").write_text(RECIPE)
    script = "import sys; sys.modules['torch'] = None; from syncline.cli.main import main; main()"
    ended = subprocess.run(
        [sys.executable, "-c", script, "migrate", "theirs.yaml"], capture_output=True, text=True
    )
    assert ended.returncode == 0 and "warning: not carried over: min_p" in ended.stderr
    Path("ours.yaml").write_text(ended.stdout)
    Path("rows.jsonl").write_text('{"problem": "1 + 1?", "solution": "2"}\n' * 2)
    config = load_config("ours.yaml", [f"model={tiny_model(num_hidden_layers=1)}", "data.train=rows.jsonl"])
    assert config.data.system_prompt == "Think:\n# first's 步" and config.export.push_to_hub is None
    assert [reward.weight for reward in config.rewards] == [2, 1, *[0.125] * 4]
    assert (config.batch_size, config.data.max_length, config.optimizer.min_learning_rate) == (2, 104, 1e-7)
    assert syncline.train(config)["step"] == 1


@pytest.mark.parametrize(("text", "name"), [(RECIPE, "TRL"), (GRPO, "verl")])
def test_their_file_in_place_of_ours_gets_one_message(text, name):
    Path("theirs.yaml").write_text(text)
    with pytest.raises(
        InputError, match=rf"^theirs.yaml is a config for {name}\..* migrate theirs.yaml > \S+$"
    ):
        load_config("theirs.yaml")


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("system_prompt: x", "Did you mean data.system_prompt?"),
        ("chat_template_kwargs: {enable_thinking: false}", "Did you mean data.chat_template_kwargs?"),
        ("lora: {r: 8}", "Did you mean lora.rank?"),
        ("lora: {lora_alpha: 8}", "Did you mean lora.alpha?"),
        ("max_prompt_length: 9", "data.max_length? data.max_length counts prompt and completion together"),
        (
            "data: {max_prompt_length: 9}",
            "data.max_length? data.max_length counts prompt and completion together",
        ),
        ("gradient_accumulation_steps: 2", "batch_size? batch_size counts a step's rows over all ranks"),
        ("trainer: {gradient_accumulation_steps: 2}", "Did you mean batch_size?"),
        (
            "actor_rollout_ref: {rollout: {n: 4}}",
            "rollout.n: Did you mean algorithm.num_generations? It counts",
        ),
        ("actor_rollout_ref.rollout.n: 4", "Did you mean algorithm.num_generations? It counts"),
        ("rollout: {n: 4}", "Did you mean algorithm.num_generations? It counts"),
        ("optimizer: {lr: 1}", "Did you mean optimizer.learning_rate?"),
        ("loss_type: ipo", "algorithm.loss_type? Each algorithm has its own"),
        ("algorithm: {loss_type: ipo}", "set algorithm.name=dpo"),
        ("lora: {lora_dropout: 0.1}", "Remove it. There is no dropout."),
        ("lora: {dropout: 0.1}", "Remove it. There is no dropout."),
        ("rollout: {system_prompt: x}", "Did you mean data.system_prompt?"),
        ("enable_thinking: false", "Did you mean data.chat_template_kwargs?"),
        ("early_stopping_patience: 3", "Did you mean eval.early_stopping.patience?"),
        ("eval: {n: 4}", "Did you mean eval.num_generations?"),
        ("eval: {max_tokens: 4}", "Did you mean eval.max_completion_length?"),
        ("eval: {steps: 4}", "Did you mean eval.every?"),
        ("eval: {batch_size: 4}", "Remove it."),
        ("roles: {critic: {lr: 1}}", "Did you mean roles.critic.optimizer.learning_rate?"),
        ("roles: {critic: {learning_rate: 1}}", "Did you mean roles.critic.optimizer.learning_rate?"),
        ("data: {train: [{path: a/b, split: x}]}", "Write owner/name:subset@split."),
        ("logging_steps: 1", "Remove it. Every step is logged."),
    ],
)
def test_their_key_in_our_config_gets_ours_and_how_it_differs(text, hint):
    Path("ours.yaml").write_text(f"model: a/model\n{text}")
    with pytest.raises(InputError) as caught:
        load_config("ours.yaml")
    assert hint in str(caught.value) and "\n" not in str(caught.value)

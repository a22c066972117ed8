import resource
import socket

import pytest

import syncline
from syncline.config.load import load_config
from syncline.config.machine import require_room
from syncline.errors import InputError

BILLION = """batch_size algorithm.num_generations algorithm.num_iterations trainer.dp trainer.tp trainer.pp
trainer.pipeline.num_micro_batches trainer.pipeline.chunks rollout.dp lora.rank sync.bucket_mb
eval.num_generations roles.reference.trainer.dp checkpoint.remap.0.groups"""


@pytest.mark.parametrize(
    ("overrides", "limit"),
    [
        *((f"{key}=1000000000", "over the limit. Use ") for key in BILLION.split()),
        ("batch_size=1000001", "Use 1,000,000 or less"),
        (f"seed={2**128 + 1}", "over the limit"),
        (f"max_steps={10**400}", "over the limit"),
        ("epochs=1e300", "over the limit"),
        ("driver.mode=async driver.max_staleness=1000000000", "completions at once, over the limit"),
        ("seed=0x" + "f" * 9000, "limit of 1,000 digits"),
        (
            "batch_size=100000 algorithm.num_generations=1000",
            "100,000,000 completions at once, over the limit",
        ),
        ("trainer.dp=1000 trainer.tp=1000", "1,000,000 ranks, over the limit of 16,384"),
        ("rollout.dp=1000 rollout.tp=1000", "1,000,000 ranks, over the limit of 16,384"),
        ("trainer.pp=64 trainer.pipeline.num_micro_batches=60000", "over the limit of 65,536"),
        ("rewards.0.args={a:\t&a\t" + "x" * 60_000 + ",b:\t[" + "*a," * 20 + "]}", "1 MiB of text"),
    ],
    ids=lambda text: text[:32],
)
def test_an_absurd_number_is_refused_with_the_limit(overrides, limit):
    remap = {"load_from": "old", "remap": [{"split": "a", "to": ["b", "c"]}]}
    with pytest.raises(InputError, match=limit):
        load_config(
            {"model": "a/b", "rewards": ["f"], "checkpoint": remap},
            [override.replace("\t", " ") for override in overrides.split(" ")],
        )


def test_the_largest_real_runs_are_within_the_limits():
    overrides = "batch_size=8192 algorithm.num_generations=256 trainer.dp=128 trainer.tp=8 trainer.pp=16"
    config = load_config({"model": "a/b", "seed": 2**64, "max_steps": 10**9}, overrides.split())
    assert config.trainer.ranks == 16_384
    with pytest.raises(InputError, match="16,384 ranks, over the limit of .* on this machine"):
        syncline.train(config)


@pytest.mark.parametrize(("end", "huge"), [("epochs", 10**9), ("max_steps", 2**128)])
def test_a_run_takes_huge_numbers_that_cost_nothing(tiny_model, tmp_path, end, huge):
    def reward(completions, trainer_state, **_):
        if trainer_state.global_step:
            raise ValueError("a step was made")
        return [float(index) for index in range(len(completions))]

    config = {
        "model": str(tiny_model()),
        "output_dir": str(tmp_path / "run"),
        end: huge,
        "batch_size": 1,
        "data": {"max_length": 8},
        "algorithm": {"num_generations": 2, "loss_type": "dr_grpo"},
        "rollout": {"max_completion_length": huge, "top_k": huge, "kv_cache_mb": huge},
    }
    with pytest.raises(Exception, match="a step was made"):
        syncline.train(config, rewards=[reward], dataset=[{"prompt": "a"}])


@pytest.mark.parametrize(("given", "kept"), [(2_592_000, 2_592_000), (1e9, 1e9), (1e300, 1e9)])
def test_a_timeout_may_mean_no_deadline(given, kept):
    rewards = [{"name": "f", "timeout_s": given}]
    driver = {"mode": "async", "max_staleness": 10_000}
    config = load_config(
        {"model": "a/b", "rewards": rewards, "driver": driver}, [f"cluster.timeout_s={given}"]
    )
    assert config.rewards[0].timeout_s == config.cluster.timeout_s == kept
    with socket.socket() as line:
        line.settimeout(config.cluster.timeout_s)


def test_an_endless_file_and_a_dict_that_repeats_itself_are_refused(monkeypatch):
    with pytest.raises(InputError, match="over 1 MiB"):
        load_config("/dev/zero")
    monkeypatch.setattr("syncline.config.load.MAX_DICT_VALUES", 1000)
    table = [0]
    for _ in range(20):
        table = [table] * 10
    with pytest.raises(InputError, match="limit of 1,000 values"):
        load_config({"model": "a/b", "rewards": [{"name": "f", "args": {"table": table}}]})


def test_a_low_limit_on_open_files_is_raised_or_else_refused(monkeypatch):
    config, before = load_config({"model": "a/b"}), resource.getrlimit(resource.RLIMIT_NOFILE)
    try:
        resource.setrlimit(resource.RLIMIT_NOFILE, (32, before[1]))
        require_room(config)
        assert resource.getrlimit(resource.RLIMIT_NOFILE)[0] == min(before[1], 65_536)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    monkeypatch.setattr(resource, "getrlimit", lambda _: (32, 32))  # a hard limit can't be raised again
    with pytest.raises(InputError, match=r"\(ulimit -n\) is 32, and this run needs 136"):
        syncline.train(config)

"""The manual's commands and Python are run, page by page, on a tiny model for one step, in one process.

A page starts in a copy of the checkout that also holds what `syncline init` writes, and the runs that pages
speak of. A command that can't be run here goes through its program's own parser: `pytest -v` lists those, each
with its reason. The few that have no parser here are in UNCHECKED, and are no test.
"""

import argparse
import ast
import inspect
import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tomllib
from contextlib import ExitStack, chdir, redirect_stdout
from pathlib import Path
from unittest import mock

import pytest
import typer

from syncline.cli import main as cli
from syncline.config.load import load_config
from syncline.recipes.plan import make_plan
from tests.data.hub import serving
from tests.manual import PAGES, QUOTES_SOURCE, ROOT, blocks, commands

UNCHECKED = r"(vllm serve|python -m venv|pip install vllm==|mkdir|chgrp|chmod)"
ONLY_PARSED = {
    r"^sbatch ": "needs Slurm",
    r"^syncline serve": "never ends",
    r"^syncline chat": "waits for a person",
    r"^ray |backend=ray": "needs a cluster",
    r"^syncline train.*vllm": "needs vLLM",
    r"^(pip|make (?!quickstart))": "installs or tests the project",
    r"^python (benchmarks/|examples/sync_)": "takes minutes on a real model",
}
GSM8K = [{"question": f"What is {n} + 1?", "answer": f"{n} + 1 = {n + 1}\n#### {n + 1}"} for n in range(2)]
TRL_RECIPE = """
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: examples/offline/chats-train.jsonl
assistant_only_loss: true
output_dir: runs/migrated
"""

# What a page's Python takes as given, and a use of what it only defines.
ROWS = [{"prompt": "Hi", "answer": "a", "data_source": "own"}] * 2
BEFORE = {
    "migrating.md": """
import shutil
shutil.rmtree("runs/demo")
brevity = lambda completions, **_: [-len(text) for text in completions]
""",
}
AFTER = {
    "rewards.md": """
import syncline
rewards = [{"name": brevity, "args": {"limit": 2}}, compute_score]
syncline.train({"model": MODEL, "output_dir": "runs/use"}, rewards, rows)
""",
    "agents.md": """
import syncline
metrics = syncline.train({"model": MODEL, "output_dir": "runs/use"}, dataset=rows, agent=run)
assert metrics["episodes/mean_turns"] == 1 and not metrics["episodes/failed"]
""",
    "tools.md": """
import syncline
assert multiply(6, 7) == 42
config = {"model": {"path": MODEL, "chat_template": "examples/tools/chat_template.jinja"}, "output_dir": "runs/use"}
syncline.train(config, dataset=rows, tools=[multiply], environment_factory=Game)
""",
}


def reason_not_to_run(words):
    return next((why for pattern, why in ONLY_PARSED.items() if re.search(pattern, " ".join(words))), None)


def commands_of(page):
    found = (words for script in blocks(page, "sh") for words in commands(script))
    return [words for words in found if not re.match(UNCHECKED, " ".join(words))]


def with_tiny_models(value, model):
    if isinstance(value, dict):
        on_hub = "revision" in value and not os.path.isabs(value.get("path", "/"))
        value = {**value, "path": str(model), "revision": None} if on_hub else value
        return {key: with_tiny_models(item, model) for key, item in value.items()}
    return value


@pytest.fixture(scope="module")
def shrunk(tiny_model, vision_model, tmp_path_factory):
    """Configs load as they are written, and are then cut down.

    A layout of several ranks is planned, and then run on one: starting ranks is slow, and has tests of its own.
    """

    def load(source, overrides=(), **options):
        config = load_config(source, overrides, **options)
        small = ["epochs=null", "max_steps=1", "batch_size=2"]
        if config.algorithm.is_online:
            small += ["algorithm.num_generations=2", "rollout.max_completion_length=2"]
        model = vision_model() if config.model.processor else tiny_model()
        config = load_config(with_tiny_models(config.model_dump(by_alias=True), model), small, **options)
        one_rank = [
            f"{key}=1" for key in ("trainer.dp", "trainer.tp", "trainer.pp", "rollout.tp", "rollout.pp")
        ]
        on_one_rank = load_config(config, [*one_rank, "driver.mode=colocated"], **options)
        if on_one_rank != config:
            make_plan(config)
        return on_one_rank

    with ExitStack() as stack:
        for module in ("cli.main", "runtime.runtime", "config.load"):
            stack.enter_context(mock.patch(f"syncline.{module}.load_config", load))
        hub = stack.enter_context(serving(tmp_path_factory.mktemp("hub"), "openai/gsm8k"))
        hub.commit({f"{split}.json": json.dumps(GSM8K).encode() for split in ("train", "test")})
        yield


@pytest.fixture(scope="module")
def checkout(tmp_path_factory, shrunk):
    with chdir(tmp_path_factory.mktemp("checkout")):
        shutil.copytree(ROOT / "examples", "examples", ignore=shutil.ignore_patterns("data"))
        run(["syncline", "init", "."])
        for path in Path().rglob("*.jsonl"):
            path.write_text("".join(path.read_text().splitlines(keepends=True)[:2]))
        shutil.copy("config.yaml", "run.yaml")
        Path("recipe.yaml").write_text(TRL_RECIPE)
        Path("rules.yaml").write_text('- {rename: "model.*", to: "module.*"}')
        run(["syncline", "train", "config.yaml", "output_dir=runs/demo"])
        run(["syncline", "train", "examples/lora.yaml"])
        saved = "runs/demo/checkpoints/step-000001"
        run(["syncline", "checkpoint", "convert", saved, "other/dcp", "--format=dcp"])
        return Path.cwd()


@pytest.fixture
def in_a_copy(checkout, tmp_path):
    with chdir(shutil.copytree(checkout, tmp_path / "checkout")), mock.patch.dict(os.environ):
        yield


def run(words):
    program, *arguments = (re.sub(r"step-\d{6}", "step-000001", word) for word in words)
    if words[-2:-1] == [">"]:
        with open(words[-1], "w") as file, redirect_stdout(file):
            run(words[:-2])
    elif program == "syncline":
        with mock.patch.object(sys, "argv", [program, *arguments]), pytest.raises(SystemExit) as ending:
            cli.main()
        assert ending.value.code == 0, shlex.join(words)
    elif program == "make":
        [command] = [command for command in commands(dry_run(arguments)) if command[0] == "syncline"]
        run(command)
    elif program == "cd":
        os.chdir(*arguments)
    elif program == "python":
        with mock.patch.object(sys, "argv", arguments):
            runpy.run_path(arguments[0], run_name="__main__")
    else:
        pytest.fail(f"Can't run `{shlex.join(words)}`. Teach this test how, or add it to ONLY_PARSED.")


def dry_run(targets):
    command = ["make", "--dry-run", "--no-print-directory", *targets]
    return subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if not all(map(reason_not_to_run, commands_of(page)))],
    ids=lambda page: page.name,
)
def test_a_page_s_commands_run(page, in_a_copy):
    for words in commands_of(page):
        if not reason_not_to_run(words):
            run(words)


def checking_arguments(real):
    """A stand-in that takes only the arguments that `real` does."""
    return mock.Mock(
        side_effect=lambda *a, **k: inspect.signature(real).bind(*a, **k) and mock.Mock(spec=real)
    )


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if blocks(page, "python") and page != QUOTES_SOURCE],
    ids=lambda page: page.name,
)
def test_a_page_s_python_runs(page, in_a_copy, tiny_model, monkeypatch):
    """Its blocks are one program, in which each function and class must be used."""
    program = "\n".join([BEFORE.get(page.name, ""), *blocks(page, "python"), AFTER.get(page.name, "")])
    tree = ast.parse(re.sub(r'"HuggingFaceTB/[\w-]+"', "MODEL", program))
    defined = {node.name for node in tree.body if isinstance(node, ast.FunctionDef | ast.ClassDef)}
    assert defined <= {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}, "Use it in AFTER."
    if "from trl import" in program:
        import trl

        stand_ins = {name: checking_arguments(getattr(trl, name)) for name in ("GRPOConfig", "GRPOTrainer")}
        monkeypatch.setitem(sys.modules, "trl", argparse.Namespace(**stand_ins))
    exec(compile(tree, page.name, "exec"), {"__name__": "__main__", "MODEL": str(tiny_model()), "rows": ROWS})


def parse_syncline(arguments):
    command = typer.main.get_command(cli.app).commands[arguments[0]]
    values = command.make_context(arguments[0], arguments[1:]).params
    # A cluster's shared folder isn't here.
    if "config" in values:
        load_config(str(values["config"]).removeprefix("/shared/"), values["overrides"] or ())


def parse_ray(arguments):
    """Only the arguments are read. Nothing is started or called."""
    from ray.scripts.scripts import cli as command

    while hasattr(command, "commands"):
        command = command.commands[arguments.pop(0)]
    if submitted := command.make_context("ray", arguments).params.get("entrypoint"):
        parse(list(submitted))


def parse_script(path, arguments):
    """Runs a script up to where it has parsed its arguments, or only imports one that takes none."""
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_end(parser, *_):
        parse_args(parser, arguments)
        sys.exit(0)

    with mock.patch.object(sys, "path", [str(path.parent), *sys.path]):
        if "parse_args" not in path.read_text():
            assert "main" in runpy.run_path(str(path)) and arguments == []
            return
        with (
            mock.patch.object(argparse.ArgumentParser, "parse_args", parse_and_end),
            pytest.raises(SystemExit) as ending,
        ):
            runpy.run_path(str(path), run_name="__main__")
    assert ending.value.code == 0


def parse(words):
    match words:
        case ["syncline", *arguments]:
            parse_syncline(arguments)
        case ["ray", *arguments]:
            parse_ray(arguments)
        case ["sbatch", *arguments]:
            script, *given = (word for word in arguments if not word.startswith("--"))
            assert (ROOT / script).is_file()
            parse_syncline(["train", *given])
        case ["make", *targets]:
            dry_run(targets)
        case ["python", script, *arguments]:
            parse_script(ROOT / script, arguments)
        case ["pip", "install", project] if extras := re.fullmatch(r"\.\[(.*)\]", project):
            offered = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
            assert set(extras[1].split(",")) <= offered.keys()
        case _:
            pytest.fail(f"Can't parse `{shlex.join(words)}`. Teach this test how, or add it to UNCHECKED.")


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(words, id=f"{page.name}, {reason}: {' '.join(words)[:60]}")
        for page in PAGES
        for words in commands_of(page)
        if (reason := reason_not_to_run(words))
    ],
)
def test_a_command_that_can_t_run_here_parses(words, checkout):
    with chdir(checkout), mock.patch.dict(os.environ):
        end = next((i for i, word in enumerate(words) if word[0] in "&|>"), None)  # the shell's part
        parse(words[:end])

"""The `syncline` command. Each command reads its config before it imports torch, so mistakes answer at once."""

import errno
import gc
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib import metadata
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml
from typer.core import TyperGroup

from syncline.cli import checkpoint
from syncline.cli.chat import talk
from syncline.cli.init import init
from syncline.cli.migrate import migrate
from syncline.cli.output import complain, say, say_json, terminal
from syncline.cli.served import config_of
from syncline.config.credentials import HIDDEN, is_random
from syncline.config.limits import MOST_RANKS
from syncline.config.load import load_config
from syncline.config.machine import raise_open_files, require_room
from syncline.config.secrets import remember, scrub
from syncline.errors import InputError, SynclineError
from syncline.report.scrubbing import scrubbed


@contextmanager
def _usage_without_keys() -> Iterator[None]:
    """Typer prints a usage error itself, and quotes the argument at fault. Its class varies with the release."""
    try:
        yield
    except Exception as error:
        if isinstance(message := vars(error).get("message"), str):
            message = re.sub(
                r"[\w-]+", lambda word: HIDDEN if is_random(word[0]) else word[0], scrub(message)
            )
            vars(error)["message"] = message
        raise


@contextmanager
def _importing_torch() -> Iterator[None]:
    """Its millions of objects live to the end, and looking for garbage among them slows the start and the exit."""
    is_first = "torch" not in sys.modules
    gc.disable()
    try:
        yield
    finally:
        if is_first:
            gc.freeze()
        gc.enable()


class _Commands(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        with _usage_without_keys():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with _usage_without_keys():
            return super().invoke(ctx)


app = typer.Typer(cls=_Commands, no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.add_typer(checkpoint.app, name="checkpoint")
app.command()(init)
app.command()(migrate)

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A YAML file.")]
Overrides = Annotated[
    list[str] | None, typer.Argument(metavar="KEY.PATH=VALUE", help="Changes to the config, as YAML.")
]
AsJson = Annotated[bool, typer.Option("--json", help="End with the figures as one line of JSON.")]

_SERVED = "A hub id, the folder of a model, an adapter, a checkpoint or a run, or a YAML file."
_SERVING_KEY = re.compile(
    r"(model|lora|device|dtype|rollout|trainer|driver|sync|cluster|data\.max_length)\b|(data|checkpoint)$"
    r"|checkpoint\.(?!every|keep|save)|data\.(system_prompt|chat_template_kwargs)\b"
)


_SAMPLING_KEY = re.compile(
    r"(model|lora|device|dtype|seed|batch_size|rewards|episodes|rollout|trainer|cluster|roles\.reward_model)\b"
    r"|time_limit$|(data|checkpoint|roles|driver(\.mode)?|algorithm\.name)$|data\.(?!shuffle|pass_rate)"
    r"|checkpoint\.(load_from|load_format|remap)"
)
_SCORING_KEY = re.compile(f"(?!batch_size|time_limit)(?:{_SAMPLING_KEY.pattern})|max_steps$")


def _refuse_idle(overrides: list[str] | None, used: re.Pattern[str], activity: str, advice: str) -> None:
    for key in (each.partition("=")[0].strip() for each in overrides or ()):
        if not used.match(key):
            raise InputError(
                f"{key} has no effect on {activity}. Remove it. The sampler's settings are under rollout, and {advice}."
            )


def _print_version(wanted: bool) -> None:
    if wanted:
        say(f"syncline {metadata.version('syncline')}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Post-training for language models."""


@app.command()
def train(config: ConfigFile, overrides: Overrides = None) -> None:
    """Train. The same command again resumes."""
    started = time.monotonic()
    loaded = load_config(config, overrides or ())
    require_room(loaded)
    with _importing_torch():
        from syncline.recipes import commands

    commands.train(loaded, loaded.rewards, None, started=started)


@app.command("eval")
def evaluate(
    config: ConfigFile,
    overrides: Overrides = None,
    show: Annotated[
        int | None, typer.Option(min=0, help="In RL, how many outputs of each set to show; 3 by default.")
    ] = None,
    save: Annotated[
        Path | None, typer.Option(metavar="FILE", help="In RL, write every completion to a new JSONL file.")
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Score the model on data.eval, and show sample outputs."""
    loaded = load_config(config, overrides or ())
    require_room(loaded)
    with _importing_torch():
        from syncline.recipes import commands

    metrics = commands.evaluate(loaded, show, save and Path(os.path.expanduser(save)))
    if as_json:
        say_json(metrics)


@app.command()
def sample(
    config: ConfigFile,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="The folder to write.")],
    overrides: Overrides = None,
    n: Annotated[int, typer.Option("--n", min=1, help="Completions for each row.")] = 8,
) -> None:
    """Sample and score each row of data.train, and write pass rates and the best answers. Resumes."""
    started = time.monotonic()
    if re.match(r"[\w.]+=", str(out)):
        raise InputError(f"{out} is where the folder to write belongs. Use: syncline sample CONFIG OUT {out}")
    loaded = load_config(config, overrides or ())
    _refuse_idle(overrides, _SAMPLING_KEY, "sampling", "--n is the number of completions")
    require_room(loaded)
    with _importing_torch():
        from syncline.recipes import sample

    sample.sample(loaded, Path(os.path.expanduser(out)).absolute(), n, started)


@app.command()
def score(
    config: ConfigFile,
    overrides: Overrides = None,
    rows: Annotated[int, typer.Option(min=1, help="How many of each source's first rows.")] = 3,
    completion: Annotated[list[str] | None, typer.Option(help="A text to score. May be repeated.")] = None,
    column: Annotated[list[str] | None, typer.Option(help="A column to score as the completion.")] = None,
    n: Annotated[
        int | None, typer.Option("--n", min=1, help="Without those, completions to sample; 2 by default.")
    ] = None,
    held_out: Annotated[bool, typer.Option("--eval", help="Take the rows from data.eval.")] = False,
    as_json: AsJson = False,
) -> None:
    """Run the rewards on a few rows and given or sampled completions. Exits 1 if any fails."""
    if (is_given := bool(completion or column)) and n is not None:
        raise InputError("--n has no effect with --completion or --column, as nothing is sampled. Remove it.")
    loaded = load_config(config, overrides or ())
    _refuse_idle(overrides, _SCORING_KEY, "scoring", "--rows and --n say how much is scored")
    require_room(loaded)
    with _importing_torch():
        from syncline.cli import score as printing
        from syncline.recipes import score

    sampled = 0 if is_given else n or 2
    trial = score.Trial("eval" if held_out else "train", rows, sampled, completion or [], column or [])
    scored = score.score(loaded, trial)
    say(printing.as_text(scored))
    if as_json:
        say_json(printing.as_json(scored))
    if any(each.failed for group in scored.groups for each in group.completions):
        raise typer.Exit(1)


@app.command()
def serve(
    source: Annotated[str, typer.Argument(metavar="MODEL_OR_CONFIG", help=_SERVED)],
    overrides: Overrides = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any that is free.")] = 8000,
) -> None:
    """Serve a model through an OpenAI-compatible endpoint."""
    loaded = load_config(config_of(source), overrides or (), runs_algorithm=False)
    _refuse_idle(overrides, _SERVING_KEY, "serving", "a request may give its own")
    require_room(loaded)
    with _importing_torch():
        from syncline.recipes import serve

    with suppress(KeyboardInterrupt):
        serve.serve(loaded, host, port, say)


@app.command()
def chat(
    source: Annotated[str, typer.Argument(metavar="MODEL_OR_RUN", help=_SERVED)],
    overrides: Overrides = None,
    system: Annotated[str | None, typer.Option(help="A system prompt, in place of the run's.")] = None,
    temperature: Annotated[float | None, typer.Option(min=0, max=100, help="0 is greedy.")] = None,
    top_p: Annotated[
        float | None, typer.Option(help="Draw from the likeliest tokens with this share.")
    ] = None,
    top_k: Annotated[int | None, typer.Option(min=0, max=10**9, help="Draw from so many. 0 is all.")] = None,
    max_tokens: Annotated[int | None, typer.Option(min=1, help="The most in one reply.")] = None,
    seed: Annotated[int | None, typer.Option(help="Makes the replies the same each time.")] = None,
) -> None:
    """Talk to a model. From a pipe, each line is a message. Sampling is by default as the config's rollout."""
    if top_p is not None and not 0 < top_p <= 1:
        raise InputError(f"--top-p {top_p:g} is not a share. Use one above 0, and at most 1.")
    if temperature is not None and math.isnan(temperature):
        raise InputError("--temperature nan is not a number. Use one, such as 0.7.")
    quoted = yaml.safe_dump(system, default_style='"').strip() if system else "null"
    changes = [] if system is None else [f"data.system_prompt={quoted}"]
    loaded = load_config(config_of(source), [*(overrides or ()), *changes], runs_algorithm=False)
    _refuse_idle(overrides, _SERVING_KEY, "a chat", "--help lists the options for it")
    require_room(loaded)
    with _importing_torch():
        from syncline.recipes.chat import conversation

    given = {"temperature": temperature, "top_p": top_p, "top_k": top_k}
    settings = {name: value for name, value in given.items() if value is not None}
    with conversation(loaded, settings, max_tokens, seed) as opened:
        talk(opened)


@app.command()
def check(
    config: ConfigFile,
    overrides: Overrides = None,
    layers: Annotated[int | None, typer.Option(help="Use only the model's first layers.")] = None,
) -> None:
    """Compare this layout with one process, in float32. Exits 1 if they differ."""
    loaded = load_config(config, overrides or ())
    require_room(loaded)
    with _importing_torch():
        from syncline.recipes import check

    findings = check.check(loaded, layers)
    for finding in findings:
        say(f"{'ok' if finding.passed else 'DIFFERS':<8}{finding.text}")
    if not all(finding.passed for finding in findings):
        raise typer.Exit(1)


@app.command()
def plan(
    config: ConfigFile,
    overrides: Overrides = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=MOST_RANKS, help="Pick a layout for this many GPUs.")
    ] = None,
    gpu_gb: Annotated[
        float | None,
        typer.Option(help="A GPU's memory, as it is sold. By default that of the GPUs here, or else 80."),
    ] = None,
    as_json: AsJson = False,
) -> None:
    """Predict ranks, memory and sync bytes, show one row, and say whether the run fits. Loads no weights."""
    if gpu_gb is not None and not 1 <= gpu_gb <= 10_000:
        raise InputError(f"--gpu-gb {gpu_gb:g} is no GPU's size. Give it in gigabytes, such as 80.")
    loaded = load_config(config, overrides or ())
    with _importing_torch():
        from syncline.cli import plan as printing
        from syncline.recipes.plan import make_plan
        from syncline.runtime.hardware import card_bytes

    planned = make_plan(loaded, gpus, None if gpu_gb is None else card_bytes(gpu_gb))
    say(printing.as_text(planned))
    say(printing.example(planned))
    say(printing.verdict(planned))
    if as_json:
        say_json(printing.as_json(planned))


@app.command()
def report(
    run_dirs: Annotated[list[Path], typer.Argument(metavar="RUN_DIR", help="Each run's output_dir.")],
    output: Annotated[
        Path | None,
        typer.Option(help="By default report.html: in the run's folder or, for several, in the current one."),
    ] = None,
) -> None:
    """Write one self-contained HTML page of a run, or of several, and name the best checkpoints."""
    from syncline.report.folder import REPORT
    from syncline.report.history import read_config
    from syncline.report.page import write_report

    output = output or (run_dirs[0] if len(run_dirs) == 1 else Path.cwd()) / REPORT
    if output.suffix not in (".html", ".htm"):  # a slip would replace one of the run's own files
        raise InputError(f"--output {output} is not an HTML file's name. Use one that ends in .html.")
    for path in run_dirs:
        read_config(path)  # refuses one that `train` would
    if gist := write_report(run_dirs, output):
        say(gist)
    say(f"The report is {output}")


def main() -> None:
    remember(sys.argv[1:])  # a message may quote an argument that was put in the wrong place
    with terminal():
        if not sys.stderr.isatty():
            os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        open_files = raise_open_files()
        try:
            with scrubbed():
                app()
        except SynclineError as error:
            complain("error", str(error))
            sys.exit(error.exit_status)
        except MemoryError:
            complain("error", "Out of memory. Use smaller batches or files, or raise the limit (ulimit -v).")
            sys.exit(1)
        except OSError as error:
            limit = f" The limit on open files (ulimit -n) is {open_files}. Raise it."
            complain("error", f"{error}.{limit if error.errno == errno.EMFILE else ''}")
            sys.exit(1)

"""What the manual says, as far as it can be checked without running it: links, paths, configs and names."""

import ast
import json
import re
import subprocess

import pytest
import yaml

import syncline
from syncline.config.keys import all_keys, dotted
from syncline.config.load import load_config
from syncline.config.schema import Config
from syncline.errors import InputError
from tests.manual import FENCED, PAGES, QUOTES_SOURCE, ROOT, blocks, fenced

KEYS = set(map(dotted, all_keys(Config)))
MINIMAL = {"model": "a/b", "data": {"train": "train.jsonl", "eval": "test.jsonl"}}
ALGORITHMS = [{"name": "grpo"}, {"name": "ppo", "beta": 0.1}, {"name": "flow"}]  # between them, every role


def cases(language, pages=PAGES):
    return [
        pytest.param(code, id=f"{page.name}-{index}")
        for page in pages
        for index, code in enumerate(blocks(page, language))
    ]


def examples(suffix):
    paths = sorted(ROOT.glob(f"examples/**/*{suffix}"))
    return [pytest.param(path, id=str(path.relative_to(ROOT))) for path in paths]


def prose(page):
    return FENCED.sub("", page.read_text(encoding="utf-8"))


def relative_links(text):
    return [link for link in re.findall(r"\]\(([^)\s]+)\)", text) if not re.match(r"\w+:", link)]


def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for link in relative_links(prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_pages_that_the_code_names_exist():
    files = [*ROOT.glob("src/**/*.py"), *ROOT.glob("examples/**/*.py"), *ROOT.glob("examples/**/*.yaml")]
    named = {name for file in files for name in re.findall(r"docs/[\w-]+\.md", file.read_text())}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_source_files_that_pages_name_exist():
    """Those with a folder in their name. A bare `rewards.py` may be the reader's own."""
    named = {name for page in PAGES for name in re.findall(r"`([\w/]+/\w+\.(?:py|yaml))[` ]", prose(page))}
    roots = ROOT, ROOT / "src/syncline"
    assert named and [name for name in named if not any((root / name).exists() for root in roots)] == []


def test_no_block_is_in_a_language_that_goes_unchecked():
    languages = {language for page in PAGES for language, _ in fenced(page)}
    assert languages <= {"sh", "python", "yaml", "json", "text", "mermaid"}


@pytest.mark.parametrize("code", cases("sh"))
def test_a_script_is_valid_shell(code):
    subprocess.run(["bash", "-n"], input=code, text=True, check=True)


@pytest.mark.parametrize("code", cases("json"))
def test_json_is_an_object_or_one_to_a_line(code):
    for text in [code] if code.startswith("{\n") else code.splitlines():
        assert isinstance(json.loads(text), dict)


@pytest.mark.parametrize("code", cases("yaml"))
def test_yaml_completes_a_minimal_config(code, tmp_path):
    """The text is loaded as it is written, since configs are read as YAML 1.2."""
    given, faults = yaml.safe_load(code), []
    for algorithm in ALGORITHMS:
        rest = {key: value for key, value in (MINIMAL | {"algorithm": algorithm}).items() if key not in given}
        (tmp_path / "config.yaml").write_text(code + (yaml.safe_dump(rest) if rest else ""))
        try:
            load_config(tmp_path / "config.yaml")
            return
        except InputError as error:
            faults.append(str(error))
    pytest.fail("\n".join(dict.fromkeys(faults)))


@pytest.mark.parametrize("path", examples(".yaml"))
def test_an_example_s_config_loads(path):
    load_config(path)


def test_quoted_source_is_the_source():
    source = {line.strip() for file in ROOT.glob("src/**/*.py") for line in file.read_text().splitlines()}
    quoted = {line.strip() for code in blocks(QUOTES_SOURCE, "python") for line in code.splitlines()}
    assert quoted and quoted - source - {"..."} == set()


def names_used(code):
    """The modules and names that the code imports, and each `name.attribute` in it."""
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.Import(names):
                yield from (alias.name for alias in names)
            case ast.ImportFrom(module, names):
                yield from (f"{module}.{alias.name}" for alias in names)
            case ast.Attribute(ast.Name(owner), attribute):
                yield f"{owner}.{attribute}"


def test_examples_and_snippets_use_only_what_the_manual_shows():
    programs = [path.read_text() for path in ROOT.glob("examples/**/*.py")]
    programs += [code for page in PAGES if page != QUOTES_SOURCE for code in blocks(page, "python")]
    used = [name.split(".", 1) for code in programs for name in names_used(code) if "." in name]
    ours = {name for owner, name in used if owner == "syncline"}
    assert ours and ours - set(syncline.__all__) == set()

    pages = (page for page in PAGES if page.stem in ("extending", "runtime"))
    shown = {name for page in pages for name in re.findall(r"`(?:\w+\.)?(\w+)", prose(page))}
    members = {name for owner, name in used if owner in ("runtime", "context", "sample")}
    assert members and members - shown == set()

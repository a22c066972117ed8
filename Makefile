PYTHON ?= python3
PYTEST = .venv/bin/pytest --numprocesses auto --maxprocesses 4 --dist loadfile --no-loadscope-reorder

.PHONY: install quickstart test test-all lint gpu

install: .venv/.installed

quickstart: install
	.venv/bin/syncline train examples/quickstart.yaml

test: install
	$(PYTEST) -m 'not exhaustive'

test-all: install
	.venv/bin/pip install --quiet --constraint constraints.txt --editable '.[clients]'
	$(PYTEST)

gpu: install
	.venv/bin/pytest --numprocesses 4 -m gpu tests/gpu
	.venv/bin/python benchmarks/gpu.py
	.venv/bin/python benchmarks/gpu_grpo.py

lint: install
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "syncline needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	.venv/bin/pip install --quiet --no-compile --constraint constraints.txt --editable '.[dev]'
	@# On every core, where pip would use one. Some packages ship files that aren't meant to compile.
	@.venv/bin/python -W ignore -m compileall -qq -j 0 .venv/lib src || true
	touch $@

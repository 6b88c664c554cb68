PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin

.PHONY: quickstart test lint llama.cpp

quickstart: .venv/installed
	$(BIN)/deburr run configs/quickstart.toml

test: .venv/installed-dev llama.cpp
	$(BIN)/pytest -n 2 --dist worksteal -q

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

llama.cpp: .venv/installed-dev
	command -v llama-server || test -x .venv/llama.cpp/bin/llama-server || ! command -v micromamba || \
		micromamba create -y -q -p "$(CURDIR)/.venv/llama.cpp" -c conda-forge 'llama.cpp=*=cpu*'

# uv unpacks torch's gigabytes several times faster than pip.
$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q uv

.venv/installed: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q -p .venv -e .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install -q -p .venv -e '.[dev]'
	touch $@ .venv/installed

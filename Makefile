PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
EXTENSION_SOURCES := CMakeLists.txt $(shell find cpp -type f)

.PHONY: demo test check docs generate bench test-install test-sanitized wheels

demo: $(INSTALLED)
	$(BIN)/attn-inputs demo $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal $(ARGS)

check: $(INSTALLED)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(INSTALLED)
	rm -rf build/docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --conf-dir docs/site . build/docs
	@echo "Open build/docs/index.html"

generate: $(INSTALLED)
	$(BIN)/python -m tools.generate
	$(BIN)/python -m tools.chart

bench: $(INSTALLED)
	$(BIN)/python -m benchmarks $(ARGS)

test-install: $(INSTALLED)
	$(BIN)/python -m tools.check_install $(ARGS)

test-sanitized: $(INSTALLED)
	tools/sanitized.sh $(BIN)/python $(ARGS)

wheels:
	$(PYTHON) -m tools.wheels $(ARGS)

# torch goes in first and pinned: left to resolve a range, pip takes the newest CUDA build.
$(VENV)/.torch:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet torch==2.13.0
	touch $@

$(INSTALLED): $(VENV)/.torch pyproject.toml $(EXTENSION_SOURCES)
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@

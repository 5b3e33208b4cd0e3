PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip --quiet --disable-pip-version-check
EXTRAS := trio,uvloop,fastapi,aiohttp,prometheus,durable,postgres,rrule,opentelemetry,dashboard

# The tests and the benchmark start hundreds of processes, which would each compile the source.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo saas dashboard install test quick lint docs bench

demo: $(VENV)/.base
	$(BIN)/python examples/quickstart.py

# The tutorial's service, on SQLite. ARGS="--port 8001" moves it.
saas: $(VENV)/.saas
	$(BIN)/uvicorn --factory examples.saas.main:create_app $(ARGS)

# A made-up shop on SQLite. ARGS="--port 8001" moves it.
dashboard: $(VENV)/.dashboard
	$(BIN)/python examples/lively_shop.py $(ARGS)

# What the tests and the linters need.
install: $(VENV)/.test

test: $(VENV)/.test
	$(BIN)/python -m pytest --numprocesses 3 --dist worksteal $(ARGS)

# The main rules on one loop, in memory and on SQLite, in under a minute.
quick: $(VENV)/.test
	$(BIN)/python -m pytest --quick --numprocesses 2 --dist worksteal $(ARGS)

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual as a site, in site/. Its search needs a server, not a file:// address.
docs: $(VENV)/.docs
	NO_MKDOCS_2_WARNING=1 $(VENV)/docs/bin/mkdocs build --strict
	@echo "To read it: $(PYTHON) -m http.server --bind 127.0.0.1 --directory site"

# The quick cases. ARGS=all adds the long ones, and ARGS=--help lists the options.
bench: $(VENV)/.bench
	$(BIN)/python -m benchmarks $(ARGS)

# Dependency groups need pip 25.1.
$(VENV)/.pip: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(PIP) install "pip>=25.1"
	touch $@

$(VENV)/.base: $(VENV)/.pip
	$(PIP) install --editable .
	touch $@

$(VENV)/.saas: $(VENV)/.base examples/saas/requirements.txt
	$(PIP) install --editable ".[dashboard,fastapi,postgres]" -r examples/saas/requirements.txt
	touch $@

$(VENV)/.dashboard: $(VENV)/.base
	$(PIP) install --editable ".[dashboard,durable]"
	touch $@

$(VENV)/.test: $(VENV)/.pip
	$(PIP) install --no-compile --editable ".[$(EXTRAS)]" --group test
	touch $@

# The site's tools have an environment of their own, so pip changes nothing under running tests.
$(VENV)/.docs: $(VENV)/.pip
	$(PYTHON) -m venv --without-pip $(VENV)/docs
	$(PIP) --python $(VENV)/docs install --no-compile --group docs
	touch $@

$(VENV)/.bench: $(VENV)/.test
	$(PIP) install --group bench
	touch $@

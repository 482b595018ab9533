PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/uv pip install --quiet
LOCKED := $(INSTALL) --python $(BIN)/python --constraint requirements.lock
PARALLEL := --numprocesses 2 --dist loadgroup --no-loadscope-reorder
LMI_TESTS := $(addprefix tests/generation/test_,architectures.py parameters.py constraints.py) \
	tests/tasks/test_batches.py

# Without cached bytecode, every server that a test starts takes several times as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo demo-djl djl serve test test-all test-lmi soak lint setup lock docs gpu-check

demo: .venv/.base
	$(BIN)/python -m carpool_deploy.demo $(ARGS)

# A full djl-serving comes first on PATH. Without one, DJL's engine runs behind deploy/djl.
demo-djl: djl .venv/.base
	PATH="$$PATH:$(CURDIR)/deploy/djl/bin" $(BIN)/python -m carpool_deploy.demo --djl rolling $(ARGS)

djl:
	@command -v djl-serving >/dev/null || deploy/djl/fetch

serve: .venv/.base
	$(BIN)/carpool serve $(ARGS)

test: .venv/.all
	$(BIN)/pytest $(PARALLEL) $(ARGS)

test-all: .venv/.all
	$(BIN)/pytest $(PARALLEL) --slow $(ARGS)

# The engine again, on the torch and transformers of the LMI image. As there, Carpool is not
# installed; the rehearsal of a deployment in `make test` uses this environment too.
test-lmi: $(BIN)/uv
	test -d .venv-lmi || $(BIN)/uv venv --quiet --python $(BIN)/python .venv-lmi
	$(INSTALL) --python .venv-lmi/bin/python --requirements pyproject.toml \
		'torch==2.11.*' 'transformers==5.9.*' 'llguidance==1.3.*' \
		hypothesis jsonschema pytest pytest-timeout pytest-xdist requests
	PYTHONPATH=$(CURDIR)/model:$(CURDIR)/deploy \
		.venv-lmi/bin/pytest $(PARALLEL) $(LMI_TESTS)

soak: .venv/.all
	PYTHONPATH=tests $(BIN)/python -m soak $(ARGS)

lint: .venv/.all
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

setup: .venv/.all

lock: $(BIN)/uv
	$(BIN)/uv pip compile --quiet --all-extras --universal --python-version 3.11 --no-annotate \
		--custom-compile-command 'make lock' --output-file requirements.lock pyproject.toml

docs: .venv/.base
	PYTHONPATH=tests $(BIN)/python tests/unit/test_docs.py

# Runs on the machine's own Python, installs nothing and downloads nothing.
gpu-check:
	PYTHONPATH=model:deploy:tests HF_HUB_OFFLINE=1 $(PYTHON) -m gpu.check $(ARGS)

$(BIN)/uv:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Carpool needs Python 3.11 or later; try: make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet uv

.venv/.base: pyproject.toml requirements.lock | $(BIN)/uv
	$(LOCKED) --editable .
	@touch $@

.venv/.all: pyproject.toml requirements.lock | $(BIN)/uv
	$(LOCKED) --editable . --requirements pyproject.toml --all-extras
	@touch $@ .venv/.base

PYTHON_VERSION := $(shell cat .python-version)
# The first interpreter of that version, unless PYTHON names one.
PYTHON ?= $(shell for python in python$(PYTHON_VERSION) python3 python \
		"$$(uv python find $(PYTHON_VERSION) 2>/dev/null)"; do \
	"$$python" -V 2>/dev/null | grep -qF "Python $(PYTHON_VERSION)." && echo "$$python" && break; done)
MISSING_PYTHON := Python $(PYTHON_VERSION) is required. Install it from python.org, or with \
	`uv python install $(PYTHON_VERSION)`
CREATE_VENV = $(or $(PYTHON),$(error $(MISSING_PYTHON))) -m venv --clear
VENV ?= .venv
BIN := $(VENV)/bin
PYTEST := -m pytest -q -n 2 --dist worksteal
OLDEST_KERAS := $(shell sed -n 's/.* keras>=\([0-9.]*\).*/\1/p' setup.cfg)
# Starts a recipe that works in a temporary directory, `$$directory`.
WITH_TEMPORARY_DIRECTORY := set -e; directory=$$(mktemp -d); trap 'rm -rf "$$directory"' EXIT

.PHONY: demo test test-oldest-keras test-install lint docs constraints
.PRECIOUS: $(VENV)/python-$(PYTHON_VERSION)

demo: $(VENV)/demo.installed
	$(BIN)/python examples/demo.py

test: $(VENV)/test.installed
	$(BIN)/python $(PYTEST)

test-oldest-keras: $(VENV)/test.installed
	$(BIN)/pip install --quiet --no-deps --upgrade --target $(VENV)/oldest keras==$(OLDEST_KERAS)
	PYTHONPATH="$(abspath $(VENV))/oldest" $(BIN)/python $(PYTEST) -m oldest_keras

# Installs as a user does, without the constraints: from a wheel, and then from the git URL.
test-install:
	$(WITH_TEMPORARY_DIRECTORY); cd "$$directory"; \
	cp "$(CURDIR)/.python-version" .; $(CREATE_VENV) environment; PATH="$$PWD/environment/bin:$$PATH"; \
	pip wheel --quiet --no-deps "$(CURDIR)"; rm -rf "$(CURDIR)/build"; \
	pip install --quiet "$$(echo ./*.whl)[demo]"; \
	sed -n '/^```python/,/^```$$/{/^```/!p;}' "$(CURDIR)/README.md" > readme.py; \
	python readme.py > readme.log; test -f digits/1/saved_model.pb; \
	pip uninstall --quiet --yes tfprobopt; pip install --quiet "git+file://$(CURDIR)"; \
	python -c "import tfprobopt; tfprobopt.ProbLineSearchSOAP(); tfprobopt.EBStopping()"

lint: $(VENV)/test.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(VENV)/docs.installed
	$(BIN)/mkdocs build --strict

# Pins the latest releases that the metadata admit, if the tests pass on them.
constraints:
	$(WITH_TEMPORARY_DIRECTORY); $(CREATE_VENV) "$$directory"; \
	"$$directory/bin/pip" install --quiet --editable ".[test,finetune]"; \
	"$$directory/bin/python" $(PYTEST); \
	"$$directory/bin/pip" list --format=freeze --exclude pip --exclude tfprobopt > constraints.txt

$(VENV)/python-$(PYTHON_VERSION):
	$(CREATE_VENV) $(VENV)
	touch $@

$(VENV)/%.installed: $(VENV)/python-$(PYTHON_VERSION) setup.cfg constraints.txt
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

# `make demo` also runs on a newer Python. The tests need this one, for vLLM and the `similar` extra.
# Resolved outside the checkout, where pyenv does not enforce .python-version.
PYTHON ?= $(or $(shell pinned=$$(cat .python-version); cd /; for each in $$pinned 3.15 3; do \
	python$$each -c 'import sys; sys.version_info >= (3, 14) or sys.exit(1); print(sys.executable)' \
	2>/dev/null && break; done),$(error warmfleet needs Python 3.14 or later))
export PYTHON := $(PYTHON)
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt --editable
WITH_TRACES := $(if $(TRACES),--traces $(TRACES))
CPU_BENCHMARKS := router_cpu ext_proc_cpu telemetry_cpu features router_capacity scheduler_cpu fleet_cpu \
	loadtest_cpu peer_cpu commands
WITH_TEST_SUPPORT := kv_estimate admin_port operator_load cold_start vllm_kv_tiers
# No result of these depends on timing, so they can share the machine.
UNTIMED_TESTS := $(patsubst %,tests/real/test_%.py,render render_by_code cache_layouts \
	scheduler_oracle semantic_model)

.PHONY: demo test lint test-real bench soak generate constraints

demo: .venv/base
	$(BIN)/warmfleet demo

test: lint
	$(BIN)/pytest --numprocesses 2 --ignore tests/real

lint: .venv/dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-real: .venv/dev
	for program in vllm nixl valkey envoy kubernetes monitoring; do scripts/install-$$program.sh || exit; done
	$(BIN)/pytest --timeout 900 --numprocesses 2 --dist loadfile $(UNTIMED_TESTS)
	$(BIN)/pytest --timeout 900 $(UNTIMED_TESTS:%=--ignore %) tests/real
	$(BIN)/pytest -m envoy tests/pipeline tests/tenants

# TRACES is a directory of public traces; without it the built-in scenarios are used.
bench: .venv/dev
	scripts/install-peers.sh
	scripts/install-envoy.sh
	scripts/install-vllm.sh
	scripts/install-nixl.sh
	scripts/install-kubernetes.sh
	scripts/install-monitoring.sh
	for part in $(CPU_BENCHMARKS); do $(BIN)/python benchmarks/$$part.py || exit; done
	for part in $(WITH_TEST_SUPPORT); do PYTHONPATH=tests $(BIN)/python benchmarks/$$part.py || exit; done
	$(BIN)/python benchmarks/semantic_cache.py $(if $(TRACES),$(wildcard $(TRACES)/question-pairs.jsonl.gz))
	$(BIN)/python benchmarks/simulated.py $(WITH_TRACES)
	$(BIN)/python benchmarks/prefill_decode.py
	$(BIN)/python benchmarks/matrix.py $(WITH_TRACES)
	$(BIN)/python benchmarks/autoscaling.py $(WITH_TRACES)
	$(BIN)/python benchmarks/live.py $(WITH_TRACES)

soak: .venv/dev
	SOAK_MINUTES=20 $(BIN)/pytest --capture no tests/real/test_soak.py

# The generated files. A test fails when one is out of date.
generate: .venv/dev
	$(BIN)/python scripts/config_page.py
	$(BIN)/python scripts/metrics_page.py > docs/metrics.md
	$(BIN)/python -m warmfleet_operator.generate
	$(BIN)/python scripts/values_schema.py

constraints: .venv/dev
	$(BIN)/pip freeze --exclude-editable > constraints.txt

.venv/base: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) .
	@touch $@

.venv/dev: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) '.[dev]'
	@touch $@ .venv/base

$(BIN)/pip:
	$(PYTHON) -m venv .venv

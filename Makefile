PYTHON ?= python3
SCRATCH ?= runs/scale
# The commit of version 0.1.0, which whole commands are timed against.
RELEASE := 5e92b4e
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-slow test-slurm lint bench bench-scale wheel-check

demo: .venv/.installed
	$(BIN)/uad demo --out runs/demo

test: .venv/.installed-extras
	$(BIN)/pytest --numprocesses 2 --dist worksteal

test-slow: .venv/.installed-extras
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow

# Needs root on Debian. It installs SLURM, which runs only for as long as the tests do.
test-slurm: .venv/.installed-extras
	tests/with-slurm $(BIN)/pytest -m slurm

lint: .venv/.installed-extras
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# make bench SUBJECTS=subjects.tsv HEAD=T1w.nii.gz uses real scans in place of simulated ones.
bench: .venv/.installed-extras .peers/.installed
	$(INSTALL) --editable '.[bench]'
	$(BIN)/python -m benchmarks $(if $(SUBJECTS),--subjects "$(SUBJECTS)") $(if $(HEAD),--head "$(HEAD)")

# Whole commands, up to the size of the thesis. The simulated cohorts stay in SCRATCH.
bench-scale: .venv/.installed
	$(BIN)/python -m benchmarks.scale --scratch "$(SCRATCH)"

wheel-check: .venv/.installed-extras
	.ci/check-wheel

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

.venv/.installed-extras: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable '.[preprocess,studies,test,lint]'
	touch $@ .venv/.installed

.peers/.installed: benchmarks/peers.txt | $(BIN)/python
	rm -rf .peers
	$(BIN)/python -m pip install --quiet --no-deps --target .peers --requirement $<
	git archive --prefix=release/ $(RELEASE) | tar -x -C .peers
	touch $@

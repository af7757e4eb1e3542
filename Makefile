# Every target does its own set-up, in .venv.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
LLVM ?= $(CURDIR)/.venv/tools/llvm
KALDI ?= $(CURDIR)/.venv/tools/kaldi
CONDA ?= $(firstword $(foreach name,micromamba mamba conda,$(shell command -v $(name))))
CREATE = $(CONDA) create --yes --quiet --override-channels --channel conda-forge --prefix
SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cuh' -o -name '*.cu')
JOBS ?= $(shell n=$$(nproc); echo $$((n < 8 ? n : 8)))
# Runs targets side by side, so that downloads and short steps leave no core idle. If one fails, so does this.
TOGETHER = --no-print-directory --jobs

export PATH := $(BIN):$(PATH)
export TORCHEXT_TEST_TOOLS ?= $(KALDI)/bin
export TORCHEXT_TEST_LLVM ?= $(LLVM)
# Packages are installed without bytecode, and importing PyTorch is slow until that is written.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: build demo test lint format bench peers debian-peers clean
.PHONY: check-wheel check-fuzzers check-installs docs record-api fuzz sanitize compile lint-python lint-native pytest

build: compile .venv/.installed

# The demo needs only the GPUs that are here, and no CUDA library if there are none.
demo: export TORCH_CUDA_ARCH_LIST ?= native
demo: build
	python -m torchext demo $(ARGS)

# WITH names targets to make during the build, and ALSO those to make beside the tests: see .ci/run.
test:
	@$(MAKE) $(TOGETHER) build lint $(WITH)
	@$(MAKE) $(TOGETHER) --assume-old=build pytest $(ALSO)

pytest: build .venv/.tested
	python -m pytest -q -n $(JOBS) --dist worksteal --ignore tests/fuzz $(ARGS)

check-fuzzers: build .venv/.tested $(LLVM)/bin/clang-tidy
	python -m pytest -q tests/fuzz

lint: lint-python lint-native

lint-python: .venv/.tested
	ruff check .
	ruff format --check .
	mypy

lint-native: .venv/.headers $(LLVM)/bin/clang-tidy
	@$(LLVM)/bin/clang-format --dry-run --Werror $(SOURCES)
	python scripts/tidy.py --llvm $(LLVM)

format: .venv/.tested $(LLVM)/bin/clang-tidy
	ruff check --fix-only .
	ruff format .
	@$(LLVM)/bin/clang-format -i $(SOURCES)

# Makes a wheel of the objects already built, and tries it in a new environment with an older PyTorch.
check-wheel: build
	python -m scripts.installs --short-demo wheel

# Every way to install, and the tests under the oldest and newest Python and PyTorch: see docs/internals/contributing.md.
check-installs: build
	python -m scripts.installs $(ARGS)

bench: build .venv/.tested
	python -m benchmarks $(ARGS)

docs: build .venv/.tested
	python -m scripts.docs

record-api: build .venv/.tested
	python -m scripts.interface

fuzz: build .venv/.tested $(LLVM)/bin/clang-tidy
	python -m tests.fuzz $(ARGS)

sanitize: build .venv/.tested
	python scripts/sanitize.py $(ARGS)

# Kaldi's and OpenFst's programs. The tests that compare with them skip without.
peers: $(KALDI)/bin/lattice-to-post

# The programs that tests take from the system.
debian-peers:
	bash .ci/apt espeak-ng graphviz locales

clean:
	rm -rf build dist torchext/_native *.egg-info .venv/.installed

compile: .venv/.headers
	python setup.py --quiet build_ext --inplace

.venv/.headers: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python scripts/packages.py build
	touch $@

.venv/.runs: .venv/.headers
	python scripts/packages.py run
	touch $@

.venv/.tested: .venv/.runs
	python scripts/packages.py test
	touch $@

.venv/.installed: .venv/.runs | compile
	python -m pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

# Reading CUDA 13 takes a recent clang. Without a conda client, the same version comes from PyPI.
$(LLVM)/bin/clang-tidy:
ifneq ($(CONDA),)
	$(CREATE) $(LLVM) clang-tools=22 clang=22 compiler-rt=22
else
	$(PYTHON) -m venv $(LLVM)
	$(LLVM)/bin/pip install --quiet 'clang-tidy==22.*' 'clang-format==22.*'
endif

# After LLVM if both are wanted, so that one client at a time writes to conda's package cache.
$(KALDI)/bin/lattice-to-post: | $(if $(filter lint,$(MAKECMDGOALS)),$(LLVM)/bin/clang-tidy)
	@test -n "$(CONDA)" || { echo "Kaldi comes from conda-forge: install micromamba, mamba or conda."; exit 1; }
	$(CREATE) $(KALDI) 'kaldi=*=cpu*'

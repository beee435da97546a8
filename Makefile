# docs/testing.md describes these targets and variables.

OUTRIGGER_TOOLS ?= .tools
override OUTRIGGER_TOOLS := $(abspath $(OUTRIGGER_TOOLS))
export OUTRIGGER_TOOLS
export PATH := $(OUTRIGGER_TOOLS)/bin:$(PATH)
# Once this C library is installed, the program is linked against it.
export OUTRIGGER_SYSROOT = $(realpath $(OUTRIGGER_TOOLS)/libc/sysroot)
export PYTHONDONTWRITEBYTECODE := 1

CARGO ?= cargo
TARGET := $(or $(CARGO_TARGET_DIR),target)
BUILT := $(TARGET)/debug
PACKED := $(or $(BINARY),$(TARGET)/release/outrigger)

.PHONY: demo dev test parity chaos lint image dist release build tools cluster-tools libc-tools lint-tools

demo: cluster-tools build
	@$(BUILT)/examples/demo $(BUILT)/outrigger examples/hello.yaml examples/service.yaml

dev: cluster-tools build
	@$(BUILT)/outrigger dev

test: tools
	$(CARGO) test --workspace --locked --no-fail-fast

# docs/parity.md describes the variables.
parity: tools
	$(if $(ON),E2E_NODE=$(ON)) $(if $(REGISTRY),E2E_REGISTRY=$(REGISTRY)) $(if $(PUSH),PARITY_PUSH=1) \
	$(if $(RECORD),PARITY_RECORD=1) $(CARGO) test --workspace --locked --test e2e -- parity::$(CASES) \
	$(if $(RECORD),--skip ::sooner::)

CHAOS_FAULTS ?= 500
CHAOS_SEED ?= $(shell date +%s)

chaos: tools
	CHAOS_FAULTS=$(CHAOS_FAULTS) CHAOS_SEED=$(CHAOS_SEED) $(CARGO) test --workspace --locked --test e2e -- chaos:: --nocapture

# docs/benchmark.md describes the variables, which reach the program through its environment.
.PHONY: bench
bench: $(if $(ON),,cluster-tools $(if $(BINARY),,release))
	BINARY="$(abspath $(PACKED))" $(CARGO) run --locked --release --package outrigger-bench --example bench

lint: lint-tools
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --locked --all-targets -- -D warnings
	python3 -m unittest discover --start-directory tests/tools/checks
	tests/tools/checks/layout.py
	tests/tools/checks/links.py
	tests/tools/checks/public_api.py
	$(CARGO) deny --locked check licenses bans
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --workspace --locked --no-deps
	shellcheck .ci/run .ci/dist
	actionlint .github/workflows/ci.yml
	ruff check --no-cache --config tests/tools/ruff.toml . tests/tools/install .ci/image
	ruff format --no-cache --config tests/tools/ruff.toml --check tests/tools tests/tools/install .ci/image
	helm lint --strict charts/outrigger

DIST ?= $(TARGET)/dist
IMAGE ?= outrigger:$(shell sed -n 's/^appVersion: //p' charts/outrigger/Chart.yaml)
SSH ?= ssh

image: $(if $(BINARY),,release)
	@.ci/image --name="$(IMAGE)" --ssh="$(SSH)" "$(PACKED)" "$(DIST)/outrigger-image.tar"

dist: $(if $(BINARY),,release)
	@.ci/dist "$(PACKED)" "$(DIST)"

release: libc-tools
	$(CARGO) build --release --locked

# With an example in the build, dependencies get the same features as in `make test`, and are compiled once for both.
build:
	$(CARGO) build --workspace --locked --bins --examples

tools:
	@tests/tools/install cluster test libc hpc network users vm

cluster-tools:
	@tests/tools/install cluster

libc-tools:
	@tests/tools/install libc

lint-tools:
	@tests/tools/install test libc lint

# docs/testing.md describes these targets and variables.

OUTRIGGER_TOOLS ?= .tools
override OUTRIGGER_TOOLS := $(abspath $(OUTRIGGER_TOOLS))
export OUTRIGGER_TOOLS
export PATH := $(OUTRIGGER_TOOLS)/bin:$(PATH)

CARGO ?= cargo
BUILT := $(or $(CARGO_TARGET_DIR),target)/debug

.PHONY: demo dev test parity chaos lint build tools cluster-tools lint-tools

demo: cluster-tools build
	@$(BUILT)/examples/demo $(BUILT)/outrigger examples/hello.yaml

dev: cluster-tools build
	@$(BUILT)/outrigger dev

test: tools
	$(CARGO) test --workspace --locked --no-fail-fast

# docs/parity.md describes the variables.
parity: tools
	$(if $(ON),E2E_NODE=$(ON)) $(if $(REGISTRY),E2E_REGISTRY=$(REGISTRY)) $(if $(PUSH),PARITY_PUSH=1) \
	$(if $(RECORD),PARITY_RECORD=1) $(CARGO) test --workspace --locked --test e2e -- parity::$(CASES) \
	$(if $(RECORD),--skip ::sooner::)

CHAOS_KILLS ?= 200
CHAOS_SEED ?= $(shell date +%s)

chaos: tools
	CHAOS_KILLS=$(CHAOS_KILLS) CHAOS_SEED=$(CHAOS_SEED) $(CARGO) test --workspace --locked --test e2e -- chaos:: --nocapture

lint: tools lint-tools
	$(CARGO) fmt --all --check
	$(CARGO) clippy --workspace --locked --all-targets -- -D warnings
	RUSTDOCFLAGS="-D warnings" $(CARGO) doc --workspace --locked --no-deps
	shellcheck .ci/run
	ruff check --no-cache --config tests/tools/ruff.toml . tests/tools/install
	ruff format --no-cache --config tests/tools/ruff.toml --check tests/tools tests/tools/install
	helm lint --strict charts/outrigger --set failover.enabled=true

# With an example in the build, dependencies get the same features as in `make test`, and are compiled once for both.
build:
	$(CARGO) build --workspace --locked --bins --examples

tools:
	@tests/tools/install cluster test hpc

cluster-tools:
	@tests/tools/install cluster

lint-tools:
	@tests/tools/install lint

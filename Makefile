PREFIX ?= /usr/local
PORT ?= 6379
DIST = dist
# The cargo profile of what is installed or packed, but for the module, which is always optimised.
PROFILE = release
PROFILE_FOLDER = $(PROFILE:dev=debug)
# A Rust target for Linux, such as aarch64-unknown-linux-gnu. With one, Zig links all that is built, for glibc 2.28.
TARGET =
BUILT = target$(TARGET:%=/%)
CARGO_BUILD = $(if $(TARGET),$(CROSS) cargo zigbuild --target $(TARGET:%-gnu=%-gnu.2.28),cargo build) --locked
CROSS = packaging/cross $(TARGET)
# The server that the tests start. Its redis-cli lies beside it.
export REDIS_SERVER ?= $(CURDIR)/.tools/redis/bin/redis-server
# Most tests only wait for a server, so even two cores can carry several.
export RUST_TEST_THREADS ?= 6

LIBRARY := libredis_semaphore.$(if $(filter Darwin,$(shell uname)),dylib,so)
MODULE := $(BUILT)/release/$(LIBRARY)
VENV := .tools/venv

.DEFAULT_GOAL := build
# Test suites that share two cores disturb each other's clocks.
.NOTPARALLEL:
.PHONY: help build debug-build redis testbed demo run check test test-needs build-tests test-rust test-newest \
	test-valkey-9 test-redis-8 test-matrix lint lint-rust lint-crates lint-imports lint-python

help: ## List these targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  make %-15s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

build: ## Build the module
	@scripts/setup libclang
	$(CARGO_BUILD) --release

debug-build:
	@scripts/setup libclang
	cargo build --locked

redis:
	@scripts/setup redis

testbed:
	cargo build --locked -p testbed

demo: build redis ## Watch it work in a throwaway Redis
	@cargo run --locked -q -p testbed --example demo

run: build redis ## Run a server from redis.conf.example in the foreground (PORT=6379)
	@mkdir -p .tools/run
	sed 's|^loadmodule [^ ]*|loadmodule "$(CURDIR)/$(MODULE)"|' redis.conf.example > .tools/run/redis.conf
	exec "$(REDIS_SERVER)" .tools/run/redis.conf --port $(PORT) --dir .tools/run

check: build debug-build redis $(VENV)/.tests ## Run the core's and the module's tests, the quick ones
	cargo test --locked -p redis-semaphore-core
	cargo test --locked -p redis-semaphore --test module

test: test-rust ## Run the tests

test-needs: build debug-build redis $(VENV)/.tests
	@scripts/setup valgrind openssl prometheus

build-tests:
	@scripts/setup libclang
	cargo test --locked --workspace --no-run

test-rust: test-needs
	cargo test --locked --workspace

# --workspace keeps the dependencies' features as test-rust built them.
test-valkey-9 test-redis-8: test-%: test-needs
	@scripts/setup $*
	REDIS_SERVER="$(CURDIR)/.tools/matrix/$*/bin/redis-server" \
		cargo test --locked --workspace --test module --test deployments

test-newest: test-valkey-9 test-redis-8 ## Run the module's tests on Valkey 9 and Redis 8

test-matrix: build redis ## Run the Rust tests on the system's Redis, Redis 7.2 and 8, and Valkey 9
	@scripts/setup matrix
	timeout 20 .tools/matrix/redis-6.2/bin/redis-server --port 0 --unixsocket .tools/too-old.sock --save "" \
		--loadmodule $(MODULE) | grep 'needs Redis 7.0.6 or later'
	@set -e; for server in .tools/redis .tools/matrix/redis-[78]* .tools/matrix/valkey-*; do \
		$$server/bin/redis-server --version; \
		$(MAKE) test-rust REDIS_SERVER="$(CURDIR)/$$server/bin/redis-server"; \
	done

lint: lint-rust lint-crates lint-imports lint-python ## Check formatting, lints, types and dependencies

lint-rust:
	@scripts/setup libclang lint
	cargo fmt --all --check
	cargo clippy --locked --workspace --all-targets -- -D warnings

lint-crates:
	@scripts/setup deny
	PATH="$(CURDIR)/.tools/cargo-deny/bin:$$PATH" cargo-deny --locked --workspace check bans licenses sources

lint-imports: $(VENV)/.tests
	$(VENV)/bin/python scripts/check_imports.py src $(patsubst %,crates/%/src,core memory client binding cli)

lint-python: $(VENV)/.tests
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy --strict scripts

$(VENV)/.tests: tests/requirements.txt
	@scripts/setup python
	$(VENV)/bin/pip install -q -r $<
	@touch $@

# Each part of the project brings its own targets, and adds them to test and lint.
include $(wildcard crates/*/targets.mk clients/*/targets.mk examples/targets.mk bench/targets.mk \
	packaging/targets.mk tests/runbooks/targets.mk)

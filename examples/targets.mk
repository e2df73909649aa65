.PHONY: test-examples lint-examples go

test: test-examples
lint: lint-examples

GO := GO111MODULE=off GOPATH=/usr/share/gocode go
EXAMPLES_PACKAGES := examples/plain/node_modules/.examples examples/gateway/node_modules/.examples

go:
	@scripts/setup go

test-examples: build redis testbed python-client debug-build-node go $(VENV)/.examples $(EXAMPLES_PACKAGES) ## Run the examples
	$(GO) build -o target/with_redigo examples/plain/with_redigo.go
	$(VENV)/bin/pytest -q examples

# redis-py leaves execute_command without annotations.
lint-examples: go $(VENV)/.examples $(VENV)/.python-client
	MYPYPATH=clients/python/src $(VENV)/bin/mypy --strict --untyped-calls-exclude redis \
		examples/plain/*.py examples/stream/*.py $(filter-out %/test_gateway.py,$(wildcard examples/gateway/*.py))
	test -z "$$(gofmt -l examples/plain/*.go)"
	$(GO) vet examples/plain/with_redigo.go

$(VENV)/.examples: examples/requirements.txt $(VENV)/.tests
	$(VENV)/bin/pip install -q -r $<
	@touch $@

examples/plain/node_modules/.examples: examples/plain/package-lock.json
	@scripts/setup node
	cd examples/plain && npm ci --no-audit --no-fund --ignore-scripts
	@touch $@

examples/gateway/node_modules/.examples: examples/gateway/package.json
	@scripts/setup node
	cd examples/gateway && npm install --no-package-lock --no-audit --no-fund --ignore-scripts
	@touch $@

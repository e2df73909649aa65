.PHONY: test-examples lint-examples

test: test-examples
lint: lint-examples

test-examples: build redis testbed python-client $(VENV)/.examples examples/plain/node_modules/.examples ## Run the examples
	@scripts/setup node
	$(VENV)/bin/pytest -q examples

# redis-py leaves execute_command without annotations.
lint-examples: $(VENV)/.examples $(VENV)/.python-client
	MYPYPATH=clients/python/src $(VENV)/bin/mypy --strict --untyped-calls-exclude redis \
		examples/plain/*.py examples/stream/*.py
	MYPYPATH=clients/python/src $(VENV)/bin/mypy --strict examples/tenants

$(VENV)/.examples: examples/requirements.txt $(VENV)/.tests
	$(VENV)/bin/pip install -q -r $<
	@touch $@

examples/plain/node_modules/.examples: examples/plain/package-lock.json
	@scripts/setup node
	cd examples/plain && npm ci --no-audit --no-fund --ignore-scripts
	@touch $@

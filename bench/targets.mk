.PHONY: bench bench-python-client lint-bench

# A release build of the Python client, apart from the debug build that the tests install.
BENCH_PYTHON := target/bench/python

bench: build redis testbed bench-python-client build-node $(VENV)/.bench bench/drivers/node_modules/.bench ## Measure against the Lua semaphores (ROWS="pair lapse" ROUNDS=3)
	@scripts/setup node valgrind strace redis-8 etcd
	PYTHONPATH=crates/testbed/python:$(BENCH_PYTHON) \
		$(VENV)/bin/python -m bench $(if $(ROUNDS),--rounds $(ROUNDS)) $(ROWS)

bench-python-client:
	rm -rf $(BENCH_PYTHON)
	$(MAKE) dist-python DIST=$(BENCH_PYTHON)
	$(VENV)/bin/pip install -q --no-deps --target $(BENCH_PYTHON) $(BENCH_PYTHON)/*.whl

lint: lint-bench

# redis-py leaves its Connection class without annotations.
lint-bench: $(VENV)/.tests $(VENV)/.bench
	MYPYPATH=clients/python/src $(VENV)/bin/mypy --strict --untyped-calls-exclude redis \
		--follow-imports silent bench crates/testbed/python/testbed.py

$(VENV)/.bench: bench/requirements.txt
	@scripts/setup python
	$(VENV)/bin/pip install -q -r $<
	@touch $@

bench/drivers/node_modules/.bench: bench/drivers/package-lock.json
	@scripts/setup node
	cd bench/drivers && npm ci --no-audit --no-fund --ignore-scripts
	@touch $@

.PHONY: bench lint-bench

bench: build redis testbed $(VENV)/.bench bench/drivers/node_modules/.bench ## Measure against the Lua semaphores (ROWS="pair lapse" ROUNDS=3)
	@scripts/setup node valgrind
	PYTHONPATH=crates/testbed/python $(VENV)/bin/python -m bench $(if $(ROUNDS),--rounds $(ROUNDS)) $(ROWS)

lint: lint-bench

# redis-py leaves its Connection class without annotations.
lint-bench: $(VENV)/.tests $(VENV)/.bench
	$(VENV)/bin/mypy --strict --untyped-calls-exclude redis bench crates/testbed/python/testbed.py

$(VENV)/.bench: bench/requirements.txt
	@scripts/setup python
	$(VENV)/bin/pip install -q -r $<
	@touch $@

bench/drivers/node_modules/.bench: bench/drivers/package-lock.json
	@scripts/setup node
	cd bench/drivers && npm ci --no-audit --no-fund --ignore-scripts
	@touch $@

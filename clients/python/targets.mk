.PHONY: python-client test-python lint-python-client dist-python

OLDEST_REDIS_PY := .tools/redis-py-5.0.1

test: test-python
lint: lint-python-client

# A debug build, installed in place.
python-client: $(VENV)/.python-client
	VIRTUAL_ENV="$(CURDIR)/$(VENV)" $(VENV)/bin/maturin develop -q -m clients/python/Cargo.toml

test-python: build redis testbed python-client $(OLDEST_REDIS_PY) ## Test the Python client
	$(VENV)/bin/pytest -q clients/python
	PYTHONPATH="$(CURDIR)/$(OLDEST_REDIS_PY)" $(VENV)/bin/pytest -q clients/python/tests/test_clients.py

lint-python-client: $(VENV)/.python-client
	$(VENV)/bin/mypy --strict clients/python/src
	$(VENV)/bin/python scripts/check_imports.py clients/python/native

dist-python: $(VENV)/.python-client ## Build the Python client's wheel into dist/
	$(VENV)/bin/maturin build --profile $(PROFILE) -m clients/python/Cargo.toml \
		-i $(VENV)/bin/python -o "$(DIST)"

$(VENV)/.python-client: clients/python/requirements.txt $(VENV)/.tests
	$(VENV)/bin/pip install -q -r $<
	@touch $@

$(OLDEST_REDIS_PY): | $(VENV)/.tests
	$(VENV)/bin/pip install -q --target $@ redis==5.0.1

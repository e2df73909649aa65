.PHONY: python-client test-python lint-python-client dist-python dist-python-source

WHEEL_TAG = $(if $(filter %-musl,$(TARGET)),musllinux_1_2,manylinux_2_28)
OLDEST_REDIS_PY := .tools/redis-py-5.0.1

test: test-python
lint: lint-python-client

# A debug build, installed in place.
python-client: $(VENV)/.python-client
	VIRTUAL_ENV="$(CURDIR)/$(VENV)" $(VENV)/bin/maturin develop -q -m clients/python/Cargo.toml

test-python: build redis testbed python-client $(OLDEST_REDIS_PY) ## Test the Python client
	$(VENV)/bin/pytest -q clients/python --ignore clients/python/tests/test_packaging.py
	PYTHONPATH="$(CURDIR)/$(OLDEST_REDIS_PY)" $(VENV)/bin/pytest -q clients/python/tests/test_clients.py

lint-python-client: $(VENV)/.python-client
	$(VENV)/bin/mypy --strict clients/python/src
	$(VENV)/bin/python scripts/check_imports.py clients/python/native

dist-python: $(VENV)/.python-client ## Build the Python client's wheel into dist/
	$(if $(TARGET),$(CROSS)) $(VENV)/bin/maturin build --profile $(PROFILE) -m clients/python/Cargo.toml -o "$(DIST)" \
		$(if $(TARGET),--zig --target $(TARGET) --compatibility $(WHEEL_TAG),-i $(VENV)/bin/python)

dist-python-source: $(VENV)/.python-client
	$(VENV)/bin/maturin sdist -m clients/python/Cargo.toml -o "$(DIST)"

$(VENV)/.python-client: clients/python/requirements.txt $(VENV)/.tests
	$(VENV)/bin/pip install -q -r $<
	@touch $@

$(OLDEST_REDIS_PY): | $(VENV)/.tests
	$(VENV)/bin/pip install -q --target $@ redis==5.0.1

.PHONY: test-python lint-python-client

test: test-python
lint: lint-python-client

test-python: build redis testbed $(VENV)/.python-client ## Test the Python client
	$(VENV)/bin/pytest -q clients/python

lint-python-client: $(VENV)/.python-client
	$(VENV)/bin/mypy --strict clients/python/src

$(VENV)/.python-client: clients/python/requirements.txt $(VENV)/.tests
	$(VENV)/bin/pip install -q -r $<
	@touch $@

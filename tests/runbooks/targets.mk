# The previous release, which the tests of upgrades start from.
PREVIOUS_COMMIT := d3a9ea4
PREVIOUS := .tools/previous

.PHONY: test-runbooks

test-needs: $(PREVIOUS)/redis-sem

test-runbooks: build redis $(PREVIOUS)/redis-sem ## Run the manual's procedures under load
	@scripts/setup openssl
	cargo test --locked -p redis-sem --test runbooks

$(PREVIOUS)/redis-sem: tests/runbooks/targets.mk
	@scripts/setup libclang
	scripts/build-previous $(PREVIOUS_COMMIT) $(PREVIOUS)

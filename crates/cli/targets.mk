CLI = target/$(PROFILE_FOLDER)/redis-sem

.PHONY: build-cli

build-cli: ## Build redis-sem
	cargo build --locked --profile $(PROFILE) -p redis-sem

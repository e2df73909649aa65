CLI = $(BUILT)/$(PROFILE_FOLDER)/redis-sem

.PHONY: build-cli

build-cli: ## Build redis-sem
	$(CARGO_BUILD) --profile $(PROFILE) -p redis-sem

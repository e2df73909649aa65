.PHONY: build-node debug-build-node test-node lint-node dist-node

NODE_CLIENT := clients/node
NODE_TOOLS := $(NODE_CLIENT)/node_modules/.installed
NODE_ADDON := $(subst redis_semaphore,redis_semaphore_node,$(LIBRARY))

test: test-node
lint: lint-node

# Takes a cargo profile and its folder. It leaves the JavaScript in build/, and the addon where that finds it.
define build-node-package
	$(CARGO_BUILD) -p redis-semaphore-node --profile $(1)
	rm -rf $(NODE_CLIENT)/build
	cd $(NODE_CLIENT) && node_modules/.bin/tsc
	node $(NODE_CLIENT)/packages.mjs addon $(NODE_CLIENT)/node_modules $(BUILT)/$(2)/$(NODE_ADDON) $(TARGET)
endef

build-node: $(NODE_TOOLS)
	$(call build-node-package,$(PROFILE),$(PROFILE_FOLDER))

debug-build-node: $(NODE_TOOLS)
	$(call build-node-package,dev,debug)

test-node: build redis testbed debug-build-node ## Test the Node.js client
	cd $(NODE_CLIENT) && node --test --test-concurrency=3 test/*.test.mjs

lint-node: $(NODE_TOOLS)
	cd $(NODE_CLIENT) && node_modules/.bin/tsc --noEmit && node_modules/.bin/prettier --check src test packages.mjs

dist-node: build-node ## Pack the Node.js client and its addon into dist/
	rm -rf $(STAGE)
	node $(NODE_CLIENT)/packages.mjs main $(STAGE)
	node $(NODE_CLIENT)/packages.mjs addon $(STAGE) $(BUILT)/$(PROFILE_FOLDER)/$(NODE_ADDON) $(TARGET)
	mkdir -p "$(DIST)"
	npm pack --loglevel=warn --pack-destination "$(DIST)" ./$(STAGE)/*
	rm -r $(STAGE)

$(NODE_TOOLS): $(NODE_CLIENT)/package-lock.json
	@scripts/setup node
	cd $(NODE_CLIENT) && npm ci --no-audit --no-fund --ignore-scripts
	@touch $@

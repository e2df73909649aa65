.PHONY: build-node debug-build-node test-node lint-node dist-node

NODE_CLIENT := clients/node
NODE_TOOLS := $(NODE_CLIENT)/node_modules/.installed
NODE_ADDON := $(subst redis_semaphore,redis_semaphore_node,$(LIBRARY))

test: test-node
lint: lint-node

# Takes a cargo profile and its folder, and leaves the package's files in build/.
define build-node-package
	cargo build --locked -p redis-semaphore-node --profile $(1)
	rm -rf $(NODE_CLIENT)/build
	cd $(NODE_CLIENT) && node_modules/.bin/tsc
	cp target/$(2)/$(NODE_ADDON) $(NODE_CLIENT)/build/$$(node -p 'process.platform + "-" + process.arch').node
endef

build-node: $(NODE_TOOLS)
	$(call build-node-package,$(PROFILE),$(PROFILE_FOLDER))

debug-build-node: $(NODE_TOOLS)
	$(call build-node-package,dev,debug)

test-node: build redis testbed debug-build-node ## Test the Node.js client
	cd $(NODE_CLIENT) && node --test --test-concurrency=3 test/*.test.mjs

lint-node: $(NODE_TOOLS)
	cd $(NODE_CLIENT) && node_modules/.bin/tsc --noEmit && node_modules/.bin/prettier --check src test

dist-node: build-node ## Pack the Node.js client for this platform into dist/
	@mkdir -p "$(DIST)"
	cd $(NODE_CLIENT) && npm pack --ignore-scripts --loglevel=warn --pack-destination "$(abspath $(DIST))"

$(NODE_TOOLS): $(NODE_CLIENT)/package-lock.json
	@scripts/setup node
	cd $(NODE_CLIENT) && npm ci --no-audit --no-fund --ignore-scripts
	@touch $@

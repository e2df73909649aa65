CLI := target/release/redis-sem
DIST := dist
DIST_NAME = redis-semaphore-$(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)-$(shell uname -sm | tr 'A-Z ' 'a-z-')

.PHONY: build-cli install-cli dist

build-cli: ## Build redis-sem
	cargo build --locked --release -p redis-sem

install: install-cli

install-cli: build-cli
	install -d "$(DESTDIR)$(PREFIX)/bin"
	install -m 755 "$(CLI)" "$(DESTDIR)$(PREFIX)/bin"

dist: build build-cli ## Pack the module, redis-sem and the example config into dist/
	rm -rf "$(DIST)/$(DIST_NAME)"
	install -d "$(DIST)/$(DIST_NAME)"
	install -m 755 "$(MODULE)" "$(DIST)/$(DIST_NAME)/$(LIBRARY)"
	install -m 755 "$(CLI)" "$(DIST)/$(DIST_NAME)"
	install -m 644 redis.conf.example LICENSE "$(DIST)/$(DIST_NAME)"
	tar -C "$(DIST)" -czf "$(DIST)/$(DIST_NAME).tar.gz" "$(DIST_NAME)"
	rm -r "$(DIST)/$(DIST_NAME)"

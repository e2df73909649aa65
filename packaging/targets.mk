.PHONY: install install-module install-cli dist dist-archive dist-deb test-packages test-installs test-platforms lint-packaging

VERSION = $(shell sed -n 's/^version = "\(.*\)"/\1/p' Cargo.toml)
ARCHIVE = redis-semaphore-$(VERSION)-$(if $(TARGET),linux-$(subst -unknown-linux,,$(TARGET:-gnu=)),$(shell uname -sm | tr 'A-Z ' 'a-z-'))
DOCDIR = $(PREFIX)/share/doc/redis-semaphore
# Debian's service may not map code from /usr/local. And the Redis 8 image loads all that is in
# /usr/local/lib/redis/modules by itself, so that a loadmodule line would abort it.
MODULEDIR ?= $(if $(filter Linux/usr/local,$(shell uname)$(PREFIX:/=)),/usr,$(PREFIX))/lib/redis/modules
# sudo hides a user's cargo, so `sudo make install` takes what that user has built.
HAS_CARGO := $(shell command -v cargo)
ZSH_FOLDER = zsh/site-functions
# A redis-sem that runs on this machine, to write the man pages and completions.
OWN_CLI = $(if $(TARGET),cargo run -q --locked -p redis-sem --,"$(CLI)")
EXTRAS = redis.conf.example monitoring/alerts.yml monitoring/dashboard.json
STAGE = target/stage/$@

test: test-packages
lint: lint-packaging

install: install-cli install-module ## Install the module and redis-sem (PREFIX, MODULEDIR, DESTDIR)

install-module: $(if $(HAS_CARGO),build)
	install -d "$(DESTDIR)$(MODULEDIR)" "$(DESTDIR)$(DOCDIR)"
	install -m 755 "$(MODULE)" "$(DESTDIR)$(MODULEDIR)/$(LIBRARY)"
	@# A redis.conf that names a copy under PREFIX must not go on loading the older version.
	@copy="$(DESTDIR)$(PREFIX)/lib/redis/modules/$(LIBRARY)"; \
		[ ! -f "$$copy" ] || [ "$$copy" -ef "$(DESTDIR)$(MODULEDIR)/$(LIBRARY)" ] || ln -sfv "$(MODULEDIR)/$(LIBRARY)" "$$copy"
	install -m 644 $(EXTRAS) "$(DESTDIR)$(DOCDIR)"
	sed 's|^loadmodule [^ ]*|loadmodule "$(MODULEDIR)/$(LIBRARY)"|' redis.conf.example > "$(DESTDIR)$(DOCDIR)/redis.conf.example"
	@printf '\nAdd this line to redis.conf on every node, and restart the server:\n\nloadmodule "%s"\n' "$(MODULEDIR)/$(LIBRARY)"

install-cli: SHARE = $(DESTDIR)$(PREFIX)/share
install-cli: $(if $(HAS_CARGO),build-cli)
	install -d "$(DESTDIR)$(PREFIX)/bin" "$(SHARE)/man/man1" "$(SHARE)/bash-completion/completions" \
		"$(SHARE)/$(ZSH_FOLDER)" "$(SHARE)/fish/vendor_completions.d"
	install -m 755 "$(CLI)" "$(DESTDIR)$(PREFIX)/bin/redis-sem"
	umask 022; $(OWN_CLI) man "$(SHARE)/man/man1"
	umask 022; $(OWN_CLI) completions bash > "$(SHARE)/bash-completion/completions/redis-sem"
	umask 022; $(OWN_CLI) completions zsh > "$(SHARE)/$(ZSH_FOLDER)/_redis-sem"
	umask 022; $(OWN_CLI) completions fish > "$(SHARE)/fish/vendor_completions.d/redis-sem.fish"

dist: dist-archive $(if $(filter %-musl,$(TARGET)),,$(if $(shell command -v dpkg-deb),dist-deb)) \
	dist-python dist-python-source dist-node
dist: ## Pack everything into dist/, with checksums (TARGET=aarch64-unknown-linux-gnu)
	cd "$(DIST)" && shasum -a 256 *[-_]$(VERSION)[-_.]* > SHA256SUMS

dist-archive: build build-cli ## Pack the module and redis-sem into an archive in dist/
	rm -rf $(STAGE)
	install -d "$(DIST)" $(STAGE)/$(ARCHIVE)
	install -m 755 "$(MODULE)" $(STAGE)/$(ARCHIVE)/$(LIBRARY)
	install -m 755 "$(CLI)" $(STAGE)/$(ARCHIVE)/redis-sem
	install -m 644 $(EXTRAS) CHANGELOG.md LICENSE $(STAGE)/$(ARCHIVE)
	tar -C $(STAGE) $(if $(filter Darwin,$(shell uname)),--uid 0 --gid 0,--owner=0 --group=0) -czf "$(DIST)/$(ARCHIVE).tar.gz" $(ARCHIVE)
	rm -r $(STAGE)

dist-deb: build build-cli ## Pack them into a Debian package in dist/
	rm -rf $(STAGE)
	$(MAKE) -s -o build -o build-cli install DESTDIR=$(STAGE) PREFIX=/usr MODULEDIR=/usr/lib/redis/modules \
		ZSH_FOLDER=zsh/vendor-completions > /dev/null
	packaging/build-deb $(STAGE) $(VERSION) "$(DIST)"
	rm -r $(STAGE)

# The packages are made of the debug builds that the other tests need anyway.
test-packages: build build-tests redis testbed $(VENV)/.tests ## Install each package elsewhere, and run a job with it
	@scripts/setup debian-redis compose
	rm -rf target/tmp/dist
	$(MAKE) -o build -o build-cli dist DIST=target/tmp/dist PROFILE=dev
	$(VENV)/bin/pytest -q tests/packages --ignore tests/packages/test_platforms.py

test-installs: build redis testbed python-client ## Install redis-sem and the Python client from their source
	cargo test --locked --workspace --test cli -- --ignored packaging::
	$(VENV)/bin/pytest -q clients/python/tests/test_packaging.py

test-platforms: redis testbed $(VENV)/.tests ## Build the Linux packages of a release, and run a job with each
	@scripts/setup arm64
	rm -rf target/tmp/platforms
	for cpu in x86_64 aarch64; do \
		$(MAKE) dist TARGET=$$cpu-unknown-linux-gnu DIST=target/tmp/platforms/$$cpu || exit; \
	done
	$(VENV)/bin/pytest -q tests/packages/test_platforms.py

lint-packaging:
	@scripts/setup actionlint shellcheck
	PATH="$(CURDIR)/.tools/actionlint/bin:$$PATH" actionlint
	shellcheck .ci/run scripts/setup scripts/build-previous packaging/build-deb packaging/cross packaging/postinst \
		deploy/start-node

.PHONY: chaos

chaos: build redis ## Inject faults into Sentinel and Cluster, and check the history (CHAOS=--help)
	cargo run --locked --release -p chaos -- $(CHAOS)

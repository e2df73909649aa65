"""The workloads. Each returns its figures, and raises if the work was not really done."""

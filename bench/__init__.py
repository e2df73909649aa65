"""Measures the module beside the Lua semaphores. docs/internals/benchmarks.md has the method."""

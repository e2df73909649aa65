"""Measures the module beside the Lua semaphores. docs/performance.md has the method."""

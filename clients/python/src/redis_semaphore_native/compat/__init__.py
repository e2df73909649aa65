"""py-redis-semaphore's interface, as a layer above the plain one.

It adds a config with a namespace, and methods that find the caller's lease by themselves:
`registry` has the rules for that.
"""

"""Twin programs that use a semaphore as an application would, in Python and in Node.js."""

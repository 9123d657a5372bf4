"""The channel dependency graph, and the tracer that builds it."""

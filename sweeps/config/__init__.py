"""A sweep's settings: their schema, loading and search dimensions."""

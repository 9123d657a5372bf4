"""Latency measurement of exported models, in a separate process on the target."""

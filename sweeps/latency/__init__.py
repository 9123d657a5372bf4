"""Latency measurement of a sweep's models on its targets."""

"""Sweep setup: validation, resource allocation, the budget and resumption."""

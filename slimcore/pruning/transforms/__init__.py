"""Transforms that apply a pruning plan to a model's layers and weights."""

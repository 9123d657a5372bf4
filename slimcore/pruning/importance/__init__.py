"""Importance scores of channels and blocks."""

"""Scheduling of trials, and their execution on Ray."""

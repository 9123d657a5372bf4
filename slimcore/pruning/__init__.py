"""Structured pruning: graph tracing, importance scores, selection and channel removal."""

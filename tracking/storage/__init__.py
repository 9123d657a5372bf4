"""Sweep storage on a local disk or S3: paths, locks, records and integrity checks."""

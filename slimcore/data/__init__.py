"""Dataset parsing and validation. This package never imports torch or writes to a dataset."""

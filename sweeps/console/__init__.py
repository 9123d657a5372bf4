"""Terminal output: live progress and result tables."""

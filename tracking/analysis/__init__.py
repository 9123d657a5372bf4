"""Results derived from the trial records: the table, model selection and diagnostics."""

"""The HTML report, the CSV report and the model card."""

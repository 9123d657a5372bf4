"""Export formats, precision conversion, and the evaluation of exported files."""

"""The settings of each stage, their base class and the YAML loader."""

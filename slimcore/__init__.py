"""Single-model stages: dataset validation, sparse training, pruning, fine-tuning, export and benchmarking."""

from slimcore import offline

offline.apply_environment_overrides()

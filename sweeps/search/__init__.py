"""The search space, the sampler and early stopping."""

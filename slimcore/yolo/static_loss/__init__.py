"""Ultralytics' losses without data-dependent shapes or host synchronization, for use in a CUDA graph.

A batch's objects are padded to a capacity. Each object has a fixed number of anchor slots, and masks
replace every selection. Values and gradients equal those of the stock criterion.
"""

"""Augmentation on the training device: the host transforms labels, and the device renders pixels."""

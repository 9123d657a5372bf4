"""The training loop for sparse training, fine-tuning and training from scratch."""

"""PyTorch models, their losses and augmentation, and the one loop that trains them."""

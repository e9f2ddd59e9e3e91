"""The isometric regularizer and the contrastive loss."""

"""Reads Hugging Face checkpoints. Pickled weights and remote code are never loaded."""

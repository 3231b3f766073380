"""Attention in plain PyTorch, a few rows at a time. Serves every spec, type and device."""

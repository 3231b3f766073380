"""Attention in plain PyTorch over cache-sized tiles. Serves every spec on any device."""

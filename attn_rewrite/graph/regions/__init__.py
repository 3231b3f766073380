"""Attention found by its shape, as regions that can run a block at a time."""

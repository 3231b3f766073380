"""The model's own steps, run a block at a time and recomputed in backward."""

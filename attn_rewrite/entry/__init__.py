"""The ways into the pass."""

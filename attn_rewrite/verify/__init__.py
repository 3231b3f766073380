"""Checking each fused site against the nodes that it replaces, on the real inputs."""

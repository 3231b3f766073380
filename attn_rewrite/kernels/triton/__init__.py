"""Flash attention in Triton: one forward and one backward, specialised by the spec."""

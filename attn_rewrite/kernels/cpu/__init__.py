"""Flash attention for CPUs, generated from the spec and compiled by LLVM."""

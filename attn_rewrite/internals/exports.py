"""Exported programs."""

from torch.export import ExportedProgram, ExportGraphSignature
from torch.fx import GraphModule


def updated(
    program: ExportedProgram, module: GraphModule, signature: ExportGraphSignature
) -> ExportedProgram:
    """A program with `program`'s weights and ranges of sizes, verified."""
    return program._update(module, signature)

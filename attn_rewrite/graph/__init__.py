"""FX: normalise a graph, match its attention, and replace it."""

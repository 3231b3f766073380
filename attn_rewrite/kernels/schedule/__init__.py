"""What every kernel needs from a spec: derived expressions, bands, diagonals and tables."""

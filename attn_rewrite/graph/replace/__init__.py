"""From a site to its op."""

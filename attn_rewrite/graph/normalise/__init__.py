"""Any captured graph to plain ATen."""

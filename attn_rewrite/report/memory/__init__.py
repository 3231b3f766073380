"""Peak memory: measured from the allocator, or predicted from fake tensors."""

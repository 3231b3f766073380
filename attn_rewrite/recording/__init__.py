"""Recording the steps on large [query, key] tensors as eager code runs, for the pass to rewrite."""

"""The kernels. They read a spec and tensors, and know nothing of FX."""

"""One file per operation: a torch reference, a Triton kernel, and when the kernel applies."""

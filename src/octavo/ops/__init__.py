"""Kernels that anyone can call on tensors. `docs/ops.md` has their contracts."""

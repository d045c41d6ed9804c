"""Low-precision LLM kernels, and a small inference engine built on them."""

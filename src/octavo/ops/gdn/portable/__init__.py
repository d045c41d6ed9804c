"""The gated delta rule in Triton: `chunked` for prefill, `recurrent` for decode."""

"""Decides what each step computes, and who holds which rows, pages and slots. Plain Python: no tensors."""

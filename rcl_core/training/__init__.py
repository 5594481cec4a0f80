"""One training loop for every method, on one process or many.

In reading order: `step` computes the gradient of a window, `trainer` applies it, `loop` repeats that and calls the
`callbacks`, and `pretrain` is the entry point.
"""

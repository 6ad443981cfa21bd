"""Groups a function's float32 ops into generated kernels. Whatever is left stays with XLA.

graph      the ops as nodes, with pads, concatenations and resizes as views and selections
walk       one kernel's formulas, from its result down to the arrays that are stored
fuser      decides what is stored, and calls a kernel for each such value
products   the same for convolutions, products and attention
"""

"""Groups a function's float32 ops into generated kernels. Whatever is left stays with XLA.

nodes           a value that may never be stored
graph           the traced ops as nodes, with pads, concatenations and resizes as views and choices
product_rules   the same for convolutions and matrix products
walk            one kernel's formulas, from its results down to the arrays that are stored
fuser           goes through the nodes in order, and stores each one that is needed in memory
products        stores a node as a product's epilogue
loops           stores a node by a loop
caller          calls a kernel
"""

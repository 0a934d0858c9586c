"""The table of operators: how each of torch's becomes nodes. Any other is first decomposed into these by torch.

An entry takes the `Call`, and then the operator's own arguments with a `Value` for each tensor.
"""

from covey.compiler.operators import activations, convolutions, elementwise, indexing, products, reductions, views
from covey.compiler.operators.call import OPERATORS, Call

__all__ = [
    "OPERATORS",
    "Call",
    "activations",
    "convolutions",
    "elementwise",
    "indexing",
    "products",
    "reductions",
    "views",
]

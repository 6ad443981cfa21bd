"""Nodes that compute no tensor: size arithmetic, and picking one of an op's results."""

import operator

from tapwise_lowering.rules.registry import rule
from tapwise_lowering.sizes import SIZE_OPS

rule("getitem")(operator.getitem)
for _name, _function in SIZE_OPS.items():
    rule(f"size.{_name}")(_function)

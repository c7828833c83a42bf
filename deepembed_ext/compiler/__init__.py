"""The backend of `torch.compile(model, backend="deepembed")`.

It replaces patterns in Dynamo's graph with this package's ops, and runs the graph eagerly. No code
is generated, and autograd records the calls as usual.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ..nn.recurrent import call_recurrent_op
from .bags import fuse_bags
from .dropouts import replace_dropouts
from .heads import fuse_heads
from .lookups import fuse_lookups

torch.compiler.allow_in_graph(call_recurrent_op)


def compile_graph(
    graph_module: fx.GraphModule, example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Rewrites `graph_module` and its subgraphs, such as checkpointed regions, in place."""
    for module in graph_module.modules():
        if isinstance(module, fx.GraphModule):
            fuse_lookups(module.graph)
            fuse_bags(module.graph)
            fuse_heads(module.graph)
            replace_dropouts(module.graph)
            module.graph.lint()
            module.recompile()
    return graph_module.forward

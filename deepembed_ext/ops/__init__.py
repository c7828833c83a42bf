"""The kernels as differentiable functions. Importing this registers `torch.ops.deepembed_ext`."""

from . import fake as fake
from .embedding import embedding
from .embedding_bag import embedding_bag
from .fold import apply_linear, fold_projection
from .head import head
from .recurrent import recurrent

__all__ = ["apply_linear", "embedding", "embedding_bag", "fold_projection", "head", "recurrent"]

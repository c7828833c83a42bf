"""Fused layers. Their parameters, state_dict keys and results match torch.nn's."""

from .cells import GRUCell, LSTMCell
from .embedding import MultiEmbedding
from .embedding_bag import Embedding, EmbeddingBag, MultiEmbeddingBag
from .head import BatchNormHead, Sequential
from .recurrent import GRU, LSTM

__all__ = [
    "GRU",
    "LSTM",
    "BatchNormHead",
    "Embedding",
    "EmbeddingBag",
    "GRUCell",
    "LSTMCell",
    "MultiEmbedding",
    "MultiEmbeddingBag",
    "Sequential",
]

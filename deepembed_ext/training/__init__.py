"""A thin training loop over tensors."""

from .data import Stream, Windows
from .evaluation import predict
from .loop import fit
from .state import History

__all__ = ["History", "Stream", "Windows", "fit", "predict"]

"""The architecture of an ensemble's networks."""

from dataclasses import dataclass
from typing import Any, Self

import torch

from ..._utils.private_rng import PrivateRng
from ..._utils.types import Array
from ...networks import DeepEmbeddedDNN, DeepEmbeddedLSTM, DeepEmbeddedNetwork
from ...nn.embedding import get_default_width
from ..preprocessing.vocabulary import UNKNOWN

_MAX_EMBEDDING_DIM = 8
# Embeddings and the output layer start small, so that a new network predicts the base rate.
_INITIAL_WEIGHT_SCALE = 0.1


def disable_output_dropout(network: DeepEmbeddedNetwork) -> None:
    """Dropout directly before a numeric output would add noise to the prediction."""
    head: Any = network.head  # only the subclasses declare it
    head[-2].p = 0.0


@dataclass
class NetworkConfig:
    architecture: str  # "dnn" or "lstm"
    cardinalities: list[int]
    embedding_dims: list[int]
    numeric_count: int
    hidden_size: int
    layer_count: int
    output_count: int
    dropout: float

    @classmethod
    def create(
        cls,
        architecture: str,
        cardinalities: list[int],
        numeric_count: int,
        hidden_size: int,
        layer_count: int,
        output_count: int,
        dropout: float,
        uses_paper_architecture: bool,
    ) -> Self:
        """Derives the embedding dimensions from the cardinalities."""
        if uses_paper_architecture:
            embedding_dims = [get_default_width(cardinality) for cardinality in cardinalities]
        else:
            embedding_dims = [min(cardinality, _MAX_EMBEDDING_DIM) for cardinality in cardinalities]
        return cls(
            architecture,
            cardinalities,
            embedding_dims,
            numeric_count,
            hidden_size,
            layer_count,
            output_count,
            dropout,
        )

    def create_network(self, initial_bias: Array) -> DeepEmbeddedNetwork:
        network = self._build_network()
        with torch.no_grad():
            for weight in (*network.embedding.parameters(), network.head[-1].weight):
                weight *= _INITIAL_WEIGHT_SCALE
            network.head[-1].bias.copy_(torch.tensor(initial_bias))
        return network

    def restore_network(self, weights: dict[str, Array]) -> DeepEmbeddedNetwork:
        """Returns a network in eval mode. Categories not in `weights` copy the UNKNOWN vector."""
        with PrivateRng(0):  # the initial weights are discarded
            network = self._build_network()
        state = {key: torch.tensor(array) for key, array in weights.items()}
        for table_index, cardinality in enumerate(self.cardinalities):
            key = f"embedding.tables.{table_index}.weight"
            table = state[key]
            state[key] = torch.cat([table, table[UNKNOWN].expand(cardinality - len(table), -1)])
        network.load_state_dict(state)
        return network.eval()

    def _build_network(self) -> DeepEmbeddedDNN | DeepEmbeddedLSTM:
        network_class = DeepEmbeddedLSTM if self.architecture == "lstm" else DeepEmbeddedDNN
        return network_class(
            self.cardinalities,
            self.numeric_count,
            self.hidden_size,
            layers=self.layer_count,
            out_features=self.output_count,
            dropout=self.dropout,
            dims=self.embedding_dims,
        ).float()

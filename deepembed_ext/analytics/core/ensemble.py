"""An ensemble of trained networks, and batch-invariant inference."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from ..._utils.types import Array
from ...networks import DeepEmbeddedNetwork
from ..preprocessing.vocabulary import Vocabulary
from .network_config import NetworkConfig

# Kernels select their algorithm by batch size. A fixed size makes a row's result bit-identical,
# whichever other rows are predicted with it.
_BLOCK_ROW_COUNT = 512
# Bounds the memory for the outputs of all networks on one chunk.
CHUNK_ROW_COUNT = 8 * _BLOCK_ROW_COUNT


def split_into_chunks(cats: Array, nums: Array) -> Iterator[tuple[Tensor, Tensor]]:
    """Splits the networks' categorical and numeric inputs into CHUNK_ROW_COUNT rows each."""
    cat_chunks = torch.from_numpy(cats).split(CHUNK_ROW_COUNT)
    num_chunks = torch.from_numpy(nums).split(CHUNK_ROW_COUNT)
    return zip(cat_chunks, num_chunks, strict=True)


def predict_in_blocks(network: torch.nn.Module, cats: Tensor, nums: Tensor) -> Array:
    """Returns float64 outputs of shape [row, output], computed in zero-padded blocks."""
    row_count, device = len(nums), next(network.parameters()).device
    # An empty input still runs one block, which gives the result its width.
    padding = -row_count % _BLOCK_ROW_COUNT if row_count else _BLOCK_ROW_COUNT
    if padding:
        cats = torch.cat([cats, cats.new_zeros(padding, *cats.shape[1:])])
        nums = torch.cat([nums, nums.new_zeros(padding, *nums.shape[1:])])
    cat_blocks = cats.to(device).split(_BLOCK_ROW_COUNT)
    num_blocks = nums.to(device).split(_BLOCK_ROW_COUNT)
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        outputs = torch.cat([network(*block) for block in zip(cat_blocks, num_blocks, strict=True)])
    return outputs[:row_count].cpu().numpy().astype(np.float64)


@dataclass
class Ensemble:
    network_config: NetworkConfig
    weights: list[dict[str, Array]]  # the state_dict of each network
    curves: list[dict[str, list[float]]]  # "train_loss" and "validation_loss" of each network

    @cached_property
    def networks(self) -> list[DeepEmbeddedNetwork]:
        return [self.network_config.restore_network(state) for state in self.weights]

    def compute_outputs(self, cats: Tensor, nums: Tensor) -> Array:
        """Returns shape [network, row, output]."""
        return np.stack([predict_in_blocks(network, cats, nums) for network in self.networks])

    def compute_mean_outputs(self, cats: Tensor, nums: Tensor) -> Array:
        """Returns the mean over the networks, shape [row, output]."""
        outputs = (predict_in_blocks(network, cats, nums) for network in self.networks)
        return reduce(np.add, outputs) / len(self.networks)

    def compute_embedding_vectors(self, table_index: int) -> Array:
        """Returns one embedding table for the ensemble, of shape [code, dimension].

        The networks' embedding axes are unrelated and cannot be averaged, so this projects the
        concatenated tables onto their principal components.
        """
        key = f"embedding.tables.{table_index}.weight"
        vectors = np.hstack([state[key] for state in self.weights]).astype(np.float64)
        vectors -= vectors.mean(0)
        eigenvectors = np.linalg.eigh(vectors.T @ vectors)[1]  # by ascending eigenvalue
        components = eigenvectors[:, ::-1][:, : self.network_config.embedding_dims[table_index]]
        return vectors @ components / np.sqrt(len(self.weights))

    def tabulate_embeddings(
        self, table_index: int, column_name: str, vocabulary: Vocabulary
    ) -> pd.DataFrame:
        vectors = self.compute_embedding_vectors(table_index)[1:]  # without the UNKNOWN row
        columns = [f"{column_name}_{dimension}" for dimension in range(vectors.shape[1])]
        return pd.DataFrame(vectors, vocabulary.to_index(column_name), columns).sort_index()

    def tabulate_learning_curves(self) -> pd.DataFrame:
        frames = [
            pd.DataFrame({name: pd.Series(losses, dtype=float) for name, losses in curve.items()})
            for curve in self.curves
        ]
        return pd.concat(dict(enumerate(frames)), names=["member", "round"]).reset_index()

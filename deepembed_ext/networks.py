"""The deep-embedded networks of Kraus, Feuerriegel and Oztekin (Algorithm 1)."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence

from . import nn
from .nn.convolution import make_causal_stack, run_fused_convolutions
from .nn.embedding import check_tensors
from .nn.module_checks import register_static_module


class DeepEmbeddedNetwork(torch.nn.Module):
    """The base class of the networks: embeddings and numeric columns, then a linear projection.

    Args:
        cardinalities: the number of categories in each of the N categorical columns.
        n_numeric: M, the number of numeric columns.
        hidden: the output width of the projection, which has no activation.
        dropout: the dropout rate of the embeddings.
        dims: the embedding width of all columns, or of each. None is `ceil(cardinality ** 0.25)`.

    Attributes:
        embedding: the MultiEmbedding.
        projection: the Linear.
        input_axes: the names of the input axes that precede the column axis.
    """

    input_axes: tuple[str, ...] = ("batch", "steps")

    def __init__(
        self,
        cardinalities: Iterable[int],
        n_numeric: int,
        hidden: int,
        dropout: float,
        dims: int | Iterable[int] | None,
    ) -> None:
        super().__init__()
        self.n_numeric = n_numeric
        self.embedding = nn.MultiEmbedding(cardinalities, dims, dropout)
        width = sum(self.embedding.dims) + n_numeric
        if n_numeric < 0 or width == 0 or hidden < 1:
            raise ValueError(
                "a network needs at least one column and one hidden unit, but has "
                f"{len(self.embedding.tables)} categorical columns, n_numeric={n_numeric} "
                f"and hidden={hidden}"
            )
        self.projection = torch.nn.Linear(width, hidden)

    def embed(self, cats: Tensor | None, nums: Tensor | None) -> Tensor:
        """Validates the inputs, and returns the input of the projection.

        Args:
            cats: integer indices `[*input_axes, N]`, or None if N is 0.
            nums: numeric columns `[*input_axes, M]`, or None if M is 0.

        Returns:
            `[*input_axes, sum(dims) + M]`.
        """
        check_tensors(cats, nums)
        for name, tensor in (("cats", cats), ("nums", nums)):
            if tensor is not None and tensor.dim() != len(self.input_axes) + 1:
                expected = ", ".join((*self.input_axes, "columns"))
                raise ValueError(f"{name} must be [{expected}], but is {list(tensor.shape)}")
        column_count = 0 if nums is None else nums.shape[-1]
        if column_count != self.n_numeric:
            raise ValueError(
                f"nums has {column_count} columns, but the network takes {self.n_numeric}"
            )
        return self.embedding(cats, nums)


def _make_head(
    in_features: int, hidden: int, layers: int, out_features: int, dropout: float
) -> nn.BatchNormHead:
    if layers < 0:
        raise ValueError(f"layers must not be negative, but is {layers}")
    return nn.BatchNormHead(in_features, [hidden] * layers, out_features, dropout)


@register_static_module
class DeepEmbeddedDNN(DeepEmbeddedNetwork):
    """For tables: maps `cats[batch, N]` and `nums[batch, M]` to `[batch, out_features]`.

    Args:
        cardinalities: the number of categories in each of the N categorical columns.
        n_numeric: M, the number of numeric columns.
        hidden: the width of the projection and each block of the head.
        layers: the number of [Linear, ReLU, BatchNorm1d] blocks in the head. It may be 0.
        out_features: the width of the output.
        dropout: the dropout rate of the embeddings, and before the last Linear.
        dims: the embedding width of all columns, or of each. None is `ceil(cardinality ** 0.25)`.
    """

    input_axes = ("batch",)

    def __init__(
        self,
        cardinalities: Iterable[int],
        n_numeric: int,
        hidden: int = 64,
        layers: int = 2,
        out_features: int = 1,
        dropout: float = 0.1,
        *,
        dims: int | Iterable[int] | None = None,
    ) -> None:
        super().__init__(cardinalities, n_numeric, hidden, dropout, dims)
        self.head = _make_head(hidden, hidden, layers, out_features, dropout)

    def forward(self, cats: Tensor | None, nums: Tensor | None = None) -> Tensor:
        """Returns predictions of shape `[batch, out_features]`.

        Args:
            cats: integer indices `[batch, N]`, or None if N is 0.
            nums: numeric columns `[batch, M]`, or None if M is 0.
        """
        embedded = self.embed(cats, nums)
        if isinstance(self.head, nn.Sequential):
            return self.head(embedded, projection=self.projection)
        return self.head(self.projection(embedded))


@register_static_module
class DeepEmbeddedLSTM(DeepEmbeddedNetwork):
    """For series: maps `cats[batch, T, N]` and `nums[batch, T, M]` to `[batch, out_features]`.

    The head reads the last hidden state: with `lengths`, that of each row's last valid step.

    Args:
        cardinalities: the number of categories in each of the N categorical columns.
        n_numeric: M, the number of numeric columns.
        hidden: the width of the projection, the recurrent state and each block of the head.
        lstm_layers: the number of recurrent layers.
        layers: the number of [Linear, ReLU, BatchNorm1d] blocks in the head. It may be 0.
        out_features: the width of the output.
        dropout: the dropout rate of the embeddings, and before the last Linear.
        cell: "lstm" or "gru".
        dims: the embedding width of all columns, or of each. None is `ceil(cardinality ** 0.25)`.
    """

    def __init__(
        self,
        cardinalities: Iterable[int],
        n_numeric: int,
        hidden: int = 32,
        lstm_layers: int = 1,
        layers: int = 1,
        out_features: int = 1,
        dropout: float = 0.1,
        cell: str = "lstm",
        *,
        dims: int | Iterable[int] | None = None,
    ) -> None:
        super().__init__(cardinalities, n_numeric, hidden, dropout, dims)
        if cell not in ("lstm", "gru"):
            raise ValueError(f"cell must be 'lstm' or 'gru', but is {cell!r}")
        layer_class = nn.LSTM if cell == "lstm" else nn.GRU
        self.recurrent = layer_class(hidden, hidden, lstm_layers, batch_first=True)
        self.head = _make_head(hidden, hidden, layers, out_features, dropout)

    def forward(
        self,
        cats: Tensor | None,
        nums: Tensor | None = None,
        lengths: Tensor | Sequence[int] | None = None,
    ) -> Tensor:
        """Returns predictions of shape `[batch, out_features]`.

        Args:
            cats: integer indices `[batch, T, N]`, or None if N is 0.
            nums: numeric columns `[batch, T, M]`, or None if M is 0.
            lengths: the number of valid steps in each row. The default is T.
        """
        embedded = self.embed(cats, nums)
        if isinstance(self.recurrent, (nn.LSTM, nn.GRU)):
            last_state, _ = self.recurrent(
                embedded, lengths=lengths, last_only=True, projection=self.projection
            )
        else:
            last_state = _compute_last_state(self.recurrent, self.projection(embedded), lengths)
        return self.head(last_state)


def _compute_last_state(
    layer: torch.nn.Module, input: Tensor, lengths: Tensor | Sequence[int] | None
) -> Tensor:
    """The top layer's final h, for a recurrent `layer` with torch.nn's interface."""
    sequence: Tensor | PackedSequence = input
    if lengths is not None:
        lengths = torch.as_tensor(lengths).cpu()
        sequence = pack_padded_sequence(input, lengths, batch_first=True, enforce_sorted=False)
    state = layer(sequence)[1]
    return (state if isinstance(state, Tensor) else state[0])[-1]


@register_static_module
class DeepEmbeddedCNN(DeepEmbeddedNetwork):
    """For series: maps `cats[batch, T, N]` and `nums[batch, T, M]` to `[batch, out_features]`.

    Each causal convolution has twice the dilation of the one before, and is followed by ReLU and
    BatchNorm. The head reads the mean over all steps, and the last step, whose receptive field is
    `1 + (kernel_size - 1) * (2 ** conv_layers - 1)` steps.

    Args:
        cardinalities: the number of categories in each of the N categorical columns.
        n_numeric: M, the number of numeric columns.
        hidden: the width of the projection, each convolution and each block of the head.
        conv_layers: the number of convolutions.
        layers: the number of [Linear, ReLU, BatchNorm1d] blocks in the head. It may be 0.
        out_features: the width of the output.
        dropout: the dropout rate of the embeddings, and before the last Linear.
        kernel_size: the number of taps in each convolution.
        dims: the embedding width of all columns, or of each. None is `ceil(cardinality ** 0.25)`.
    """

    def __init__(
        self,
        cardinalities: Iterable[int],
        n_numeric: int,
        hidden: int = 32,
        conv_layers: int = 3,
        layers: int = 1,
        out_features: int = 1,
        dropout: float = 0.1,
        kernel_size: int = 3,
        *,
        dims: int | Iterable[int] | None = None,
    ) -> None:
        super().__init__(cardinalities, n_numeric, hidden, dropout, dims)
        for name, value in (("conv_layers", conv_layers), ("kernel_size", kernel_size)):
            if value < 1:
                raise ValueError(f"{name} must be positive, but is {value}")
        self.convolutions = make_causal_stack(hidden, conv_layers, kernel_size)
        self.head = _make_head(2 * hidden, hidden, layers, out_features, dropout)

    def forward(self, cats: Tensor | None, nums: Tensor | None = None) -> Tensor:
        """Returns predictions of shape `[batch, out_features]`.

        Args:
            cats: integer indices `[batch, T, N]`, or None if N is 0.
            nums: numeric columns `[batch, T, M]`, or None if M is 0.
        """
        embedded, features = self.embed(cats, nums), None
        if isinstance(self.head, nn.Sequential):
            features = run_fused_convolutions(embedded, self.projection, self.convolutions)
        if features is None:
            features = self.convolutions(self.projection(embedded).mT).mT
        return self.head(torch.cat([features[:, -1], features.mean(1)], 1))

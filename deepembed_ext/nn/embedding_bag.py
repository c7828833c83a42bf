"""Pooled embeddings of many tables, and drop-in versions of torch's single-table layers."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic

from .. import ops
from .._utils.torch_internals import (
    get_list_modules,
    get_tensor,
    is_transform_active,
    is_unmodified_module,
)
from ..ops import dispatch, native
from ..reference import BagOptions
from .embedding import TABLE_CLASSES, create_tables
from .module_checks import register_static_module

# The sizes at which a single table's forward and backward pass beat torch's, measured on a CPU.
# With fewer lookups, torch's lower overhead per call wins.
MIN_LOOKUPS, MIN_BAG_LOOKUPS = 4096, 512
# Embedding: torch's cost per lookup dominates only in narrow rows that the batch mostly covers.
_MAX_WIDTH, _MAX_ROWS_PER_LOOKUP, _MAX_ELEMENTS_PER_LOOKUP = 128, 2, 32
# On the CPU, torch gives each thread at least this many rows of the gradient. The kernel uses one
# thread for a table of those sizes, and beats two of torch's.
_TORCH_ROWS_PER_THREAD, _MAX_TORCH_THREADS = 1000, 2
_HALF_DTYPES = (torch.bfloat16, torch.float16)

type _TableInputs = Tensor | Sequence[Tensor]


def _find_option_without_kernel(table: nn.Embedding | nn.EmbeddingBag) -> str | None:
    if table.max_norm is not None:
        return "max_norm"
    if table.scale_grad_by_freq:
        return "scale_grad_by_freq"
    return "mode='max'" if isinstance(table, nn.EmbeddingBag) and table.mode == "max" else None


def _is_half_without_kernel(weight: Tensor) -> bool:
    """Whether the kernels would need a float32 copy of the whole table, which torch's op avoids."""
    return (
        weight.dtype in _HALF_DTYPES
        and native.supports_device(weight.device)
        and weight.dtype not in native.devices[weight.device.type].storage_dtypes
    )


def _find_fallback_reason(table: nn.Embedding | nn.EmbeddingBag) -> str | None:
    if option := _find_option_without_kernel(table):
        return f"no kernel covers {option}"
    if table.sparse:
        return "it is faster for a single sparse table"
    weight = table.weight
    if not native.supports_device(weight.device):
        return f"no kernel covers the device {weight.device.type}"
    if weight.dtype not in native.devices[weight.device.type].storage_dtypes:
        return f"no kernel covers {weight.dtype}"
    return None


def _can_use_kernel(table: Any, weight: Tensor, input: Tensor) -> bool:
    """Whether a single table needs a gradient that the kernels can compute."""
    return (
        torch.is_grad_enabled()
        and weight.requires_grad
        and type(weight) in (nn.Parameter, Tensor)
        and type(input) is Tensor
        and weight.numel() > 0
        and not (input.is_nested or is_transform_active())
        and table.get_fallback_reason() is None
    )


def _is_lookup_faster(weight: Tensor, lookup_count: int) -> bool:
    row_count, width = weight.shape
    return (
        row_count <= _MAX_ROWS_PER_LOOKUP * lookup_count
        and width <= _MAX_WIDTH
        and row_count * width <= _MAX_ELEMENTS_PER_LOOKUP * lookup_count
        and (
            row_count <= _MAX_TORCH_THREADS * _TORCH_ROWS_PER_THREAD
            or torch.get_num_threads() <= _MAX_TORCH_THREADS
            or not weight.is_cpu
        )
    )


@register_static_module
class Embedding(nn.Embedding):
    """`torch.nn.Embedding`, with its arguments and keys, and a faster dense gradient.

    Small inputs and calls that need no gradient run torch's op, which is as fast or faster there.
    `num_embeddings`, `embedding_dim`, `padding_idx`, `max_norm`, `norm_type`, `scale_grad_by_freq`,
    `sparse`, `_weight`, `_freeze`, `device` and `dtype` are as in torch.
    """

    def get_fallback_reason(self) -> str | None:
        """Why this table runs torch's op at every input size, or None."""
        return _find_fallback_reason(self)

    def forward(self, input: Tensor) -> Tensor:
        """Returns the rows of the table at the indices in `input`."""
        weight, padding_index = get_tensor(self, "weight"), self.padding_idx
        # Tracers and tensor subclasses get F.embedding, which they know.
        if not (is_compiling() or has_torch_function_variadic(input, weight)):
            if (
                input.numel() >= MIN_LOOKUPS
                and not self.sparse
                and _is_lookup_faster(weight, input.numel())
                and _can_use_kernel(self, weight, input)
            ):
                padding_indices = None if padding_index is None else [padding_index]
                return ops.embedding(input.unsqueeze(-1), None, [weight], 0.0, padding_indices)
            if self.max_norm is None and (padding_index is None or padding_index >= 0):
                # Skipping F.embedding recovers the time of the checks above.
                return torch.embedding(
                    weight,
                    input,
                    -1 if padding_index is None else padding_index,
                    self.scale_grad_by_freq,
                    self.sparse,
                )
        return F.embedding(
            input,
            weight,
            self.padding_idx,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.sparse,
        )


TABLE_CLASSES.add(Embedding)


@register_static_module
class EmbeddingBag(nn.EmbeddingBag):
    """`torch.nn.EmbeddingBag`, with its arguments and keys, and a faster dense gradient.

    Small inputs and calls that need no gradient run torch's op, which is as fast or faster there.
    `num_embeddings`, `embedding_dim`, `max_norm`, `norm_type`, `scale_grad_by_freq`, `mode`,
    `sparse`, `_weight`, `include_last_offset`, `padding_idx`, `device` and `dtype` are as in torch.
    """

    def get_fallback_reason(self) -> str | None:
        """Why this table runs torch's op at every input size, or None."""
        return _find_fallback_reason(self)

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """Pools each bag of `input`. `offsets` and `per_sample_weights` are as in torch."""
        weight = get_tensor(self, "weight")
        if (
            not self.sparse
            and not (is_compiling() or has_torch_function_variadic(input, weight))
            and input.numel() >= MIN_BAG_LOOKUPS
            and _can_use_kernel(self, weight, input)
            # torch raises its usual errors for other combinations.
            and input.dim() == (2 if offsets is None else 1)
            and (per_sample_weights is None or self.mode == "sum")
        ):
            options = BagOptions(
                self.mode == "mean", self.include_last_offset, [self.padding_idx], [False]
            )
            return ops.embedding_bag(
                [weight],
                [input],
                [] if offsets is None else [offsets],
                [] if per_sample_weights is None else [per_sample_weights],
                options,
            )
        return F.embedding_bag(
            input,
            weight,
            offsets,
            self.max_norm,
            self.norm_type,
            self.scale_grad_by_freq,
            self.mode,
            self.sparse,
            per_sample_weights,
            self.include_last_offset,
            self.padding_idx,
        )


def _list_per_table(name: str, values: object, table_count: int) -> list[Any]:
    """One entry per table, from a sequence of them or from a tensor `[B, L, table_count]`."""
    if values is None and name != "input":
        return [None] * table_count
    if isinstance(values, Tensor) and name != "offsets":
        if values.dim() != 3 or values.shape[2] != table_count:
            raise ValueError(
                f"{name} must have shape [batch, bag_size, {table_count}], or be a list with a "
                f"tensor for each table, but has shape {list(values.shape)}"
            )
        return list(values.permute(2, 0, 1).contiguous().unbind())
    if not isinstance(values, (list, tuple)):
        raise TypeError(
            f"{name} must be a list with a tensor for each table, but is a {type(values).__name__}"
        )
    if len(values) != table_count:
        raise ValueError(f"{name} has {len(values)} entries, but there are {table_count} tables")
    for index, value in enumerate(values):
        if not isinstance(value, Tensor) and (value is not None or name == "input"):
            raise TypeError(
                f"the {name} of table {index} must be a tensor, but is a {type(value).__name__}"
            )
    return list(values)


@register_static_module
class MultiEmbeddingBag(nn.Module):
    """Pools a bag of rows from each of several tables, and concatenates the results.

    `dims`, `padding_idx` and `sparse` take one value for all tables, or one for each.

    Args:
        cardinalities: the number of rows in each table.
        dims: the embedding width. The default is `ceil(cardinality ** 0.25)`.
        dropout: the dropout rate of the pooled vectors.
        mode: "sum" or "mean". An empty bag gives zeros.
        include_last_offset: whether each table's offsets also hold the end of its last bag.
        padding_idx: the index that is left out of every bag, and gets no gradient.
        sparse: whether the gradient is a sparse tensor, as `optim.SparseAdam` needs.
        device, dtype: those of the tables.

    Attributes:
        tables: a ModuleList with one `nn.EmbeddingBag` per table.
    """

    def __init__(
        self,
        cardinalities: Iterable[int],
        dims: int | Iterable[int] | None = None,
        dropout: float = 0.0,
        *,
        mode: str = "mean",
        include_last_offset: bool = False,
        padding_idx: int | Iterable[int | None] | None = None,
        sparse: bool | Iterable[bool] = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, but is {dropout}")
        if mode not in ("sum", "mean"):
            raise ValueError(f"mode must be 'sum' or 'mean', but is {mode!r}")
        self.dropout = dropout
        make_table = partial(
            nn.EmbeddingBag,
            mode=mode,
            include_last_offset=include_last_offset,
            device=device,
            dtype=dtype,
        )
        self.tables = create_tables(make_table, cardinalities, dims, padding_idx, sparse)
        if not self.tables:
            raise ValueError("cardinalities is empty, but there must be at least one table")

    def forward(
        self,
        input: _TableInputs,
        offsets: Sequence[Tensor | None] | None = None,
        per_sample_weights: Tensor | Sequence[Tensor | None] | None = None,
    ) -> Tensor:
        """Pools B bags from each of the N tables.

        Args:
            input: int32 or int64 indices `[B, L, N]`, for bags of L. Or a list with each table's
                input as `nn.EmbeddingBag` takes it: `[B, L]`, with any L, or 1-D with offsets.
            offsets: a list with the start of each bag for a 1-D input, and None for a 2-D one.
            per_sample_weights: finite factors in the layout of `input`, for mode "sum". In a list,
                None stands for ones.

        Returns:
            `[B, sum(dims)]`.
        """
        tables = get_list_modules(self, "tables")
        indices = _list_per_table("input", input, len(tables))
        table_offsets = _list_per_table("offsets", offsets, len(tables))
        weights = _list_per_table("per_sample_weights", per_sample_weights, len(tables))
        for index, table_indices in enumerate(indices):
            has_offsets = table_offsets[index] is not None
            if table_indices.dim() != (1 if has_offsets else 2):
                raise ValueError(
                    f"the input of table {index} must be 2-D, or 1-D with offsets, but is "
                    f"{table_indices.dim()}-D {'with' if has_offsets else 'without'} offsets"
                )
        return self._pool_inputs(tables, indices, table_offsets, weights)

    def _call_tables(
        self, tables: list[Any], indices: list[Any], offsets: list[Any], weights: list[Any]
    ) -> Tensor:
        outputs = []
        for index, table in enumerate(tables):
            try:
                outputs.append(table(indices[index], offsets[index], weights[index]))
            except (IndexError, RuntimeError, ValueError) as error:
                error.add_note(f"The error is in table {index}.")
                raise
        output = torch.cat(outputs, 1)
        return F.dropout(output, self.dropout) if self.training and self.dropout else output

    def _pool_inputs(
        self, tables: list[Any], indices: list[Any], offsets: list[Any], weights: list[Any]
    ) -> Tensor:
        first_table = tables[0]
        if not all(_can_share_kernel(table, first_table) for table in tables):
            # Hooks and parametrizations, such as pruning's, run only if the table itself is called.
            dispatch.check_fallback_allowed("a table with hooks, parametrizations or other options")
            return self._call_tables(tables, indices, offsets, weights)
        values = [get_tensor(table, "weight") for table in tables]
        if _is_half_without_kernel(values[0]):
            return self._call_tables(tables, indices, offsets, weights)
        if all(weight is None for weight in weights):
            weights = []
        elif first_table.mode != "sum":
            raise ValueError(f"per_sample_weights need mode='sum', not {first_table.mode!r}")
        else:
            weights = [
                values[0].new_ones(table_indices.shape) if weight is None else weight
                for table_indices, weight in zip(indices, weights, strict=True)
            ]
        options = BagOptions(
            first_table.mode == "mean",
            first_table.include_last_offset,
            [table.padding_idx for table in tables],
            [table.sparse for table in tables],
            self.dropout if self.training else 0.0,
            requires_finite_weights=True,
        )
        offsets = [table_offsets for table_offsets in offsets if table_offsets is not None]
        return ops.embedding_bag(values, indices, offsets, weights, options)

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return f"dropout={self.dropout}"


def _can_share_kernel(table: Any, first_table: Any) -> bool:
    return (
        (is_unmodified_module(table, nn.EmbeddingBag) or is_unmodified_module(table, EmbeddingBag))
        and _find_option_without_kernel(table) is None
        and table.mode == first_table.mode
        and table.include_last_offset == first_table.include_last_offset
    )


class UnfusedMultiEmbeddingBag(MultiEmbeddingBag):
    """The class that `unfuse` assigns: the same tables, run by PyTorch's ops."""

    _pool_inputs = MultiEmbeddingBag._call_tables

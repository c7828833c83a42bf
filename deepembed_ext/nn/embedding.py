"""Embedding tables for several categorical columns, in one module."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .. import ops
from .._utils.torch_internals import (
    get_list_modules,
    get_tensor,
    is_unmodified_module,
    view_children_as_list,
)
from ..ops import dispatch
from .module_checks import register_static_module

_LARGE_TABLE_ELEMENTS = 1 << 19
# The classes whose forward is only a lookup. de.nn.Embedding adds itself.
TABLE_CLASSES: set[type[nn.Module]] = {nn.Embedding}


def _is_unmodified_table(table: nn.Module) -> bool:
    return type(table) in TABLE_CLASSES and is_unmodified_module(table, type(table))


def get_default_width(cardinality: int) -> int:
    """The embedding width for a table of `cardinality` categories."""
    return math.ceil(cardinality**0.25)


def _broadcast_to_tables[Value](
    name: str, values: Value | Iterable[Value], table_count: int
) -> list[Value]:
    entries = list(values) if isinstance(values, Iterable) else [values] * table_count
    if len(entries) != table_count:
        raise ValueError(f"{name} has {len(entries)} entries, but there are {table_count} tables")
    return entries


def create_tables(
    make_table: Callable[..., nn.Module],
    cardinalities: Iterable[int],
    dims: int | Iterable[int] | None,
    padding_idx: int | Iterable[int | None] | None,
    sparse: bool | Iterable[bool],
) -> nn.ModuleList:
    """Validates the arguments of a multi-table module, and calls `make_table` for each table."""
    tables = nn.ModuleList()
    sizes = [operator.index(size) for size in cardinalities]
    widths: list[int | None] = _broadcast_to_tables("dims", dims, len(sizes))
    padding_indices: list[int | None] = _broadcast_to_tables("padding_idx", padding_idx, len(sizes))
    sparse_flags: list[bool] = _broadcast_to_tables("sparse", sparse, len(sizes))
    settings = zip(sizes, widths, padding_indices, sparse_flags, strict=True)
    for table_index, (size, width, padding_index, is_sparse) in enumerate(settings):
        if size < 1 or (width is not None and width < 1):
            raise ValueError(
                f"table {table_index} needs a positive cardinality and width, "
                f"but has cardinality={size} and width={width}"
            )
        if padding_index is not None and not -size <= padding_index < size:
            raise ValueError(
                f"padding_idx {padding_index} is outside table {table_index} of {size} rows"
            )
        width = get_default_width(size) if width is None else operator.index(width)
        tables.append(make_table(size, width, padding_idx=padding_index, sparse=is_sparse))
    return tables


def check_tensors(cats: object, nums: object) -> None:
    """Raises TypeError unless each of `cats` and `nums` is a tensor or None."""
    for name, value in (("cats", cats), ("nums", nums)):
        if value is not None and not isinstance(value, Tensor):
            raise TypeError(f"{name} must be a tensor, but is a {type(value).__name__}")


def _remove_tables_prefix(
    module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: object
) -> None:
    """Lets a `from_torch` module load the checkpoint of a constructed MultiEmbedding too."""
    tables_prefix = f"{prefix}tables."
    for key in [key for key in state_dict if key.startswith(tables_prefix)]:
        state_dict[prefix + key.removeprefix(tables_prefix)] = state_dict.pop(key)


@register_static_module
class MultiEmbedding(nn.Module):
    """One embedding table per categorical column, concatenated with the numeric columns.

    `dims`, `padding_idx` and `sparse` take one value for all tables, or one for each.

    Args:
        cardinalities: the number of categories in each column.
        dims: the embedding width. The default is `ceil(cardinality ** 0.25)`.
        dropout: the dropout rate of the embeddings. Numeric columns get no dropout.
        padding_idx: the index whose embedding starts at zero and gets no gradient.
        sparse: whether the gradient is a sparse tensor.
        device, dtype: those of the tables.

    Attributes:
        tables: a ModuleList with one `nn.Embedding` per column.
    """

    _uses_sparse_grads_for_large_tables = False

    def __init__(
        self,
        cardinalities: Iterable[int],
        dims: int | Iterable[int] | None = None,
        dropout: float = 0.0,
        *,
        padding_idx: int | Iterable[int | None] | None = None,
        sparse: bool | Iterable[bool] = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if not 0 <= dropout <= 1:
            raise ValueError(f"dropout must be between 0 and 1, but is {dropout}")
        self.dropout = dropout
        make_table = partial(nn.Embedding, device=device, dtype=dtype)
        self.tables = create_tables(make_table, cardinalities, dims, padding_idx, sparse)

    @classmethod
    def from_torch(cls, embeddings: Iterable[nn.Embedding], dropout: float = 0.0) -> Self:
        """Wraps existing tables. Their parameters are shared, not copied.

        The state_dict has the keys of an `nn.ModuleList` of the tables, such as "0.weight".

        Args:
            embeddings: one `nn.Embedding` per column, with no subclass, hooks, `max_norm` or
                `scale_grad_by_freq`.
            dropout: the dropout rate of the embeddings.
        """
        module = cls([], dropout=dropout)
        del module.tables  # the tables become direct children, as in a ModuleList
        module.register_load_state_dict_pre_hook(_remove_tables_prefix)
        for table_index, table in enumerate(embeddings):
            if not _is_unmodified_table(table):
                raise TypeError(
                    f"table {table_index} must be an nn.Embedding with no subclass or hooks"
                )
            if table.max_norm is not None or table.scale_grad_by_freq:
                raise ValueError(f"table {table_index} sets max_norm or scale_grad_by_freq")
            module.add_module(str(table_index), table)
            module.training = table.training
        return module

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name != "tables":
                raise
            return view_children_as_list(self)  # the layout of `from_torch`

    @property
    def cardinalities(self) -> list[int]:
        """The number of rows in each table."""
        return [table.num_embeddings for table in get_list_modules(self, "tables")]

    @property
    def dims(self) -> list[int]:
        """The width of each table."""
        return [table.embedding_dim for table in get_list_modules(self, "tables")]

    def forward(self, cats: Tensor | None, nums: Tensor | None = None) -> Tensor:
        """Embeds `cats`, applies dropout, and appends `nums`.

        Args:
            cats: int32 or int64 indices `[..., N]`, or None if there are no tables.
            nums: numeric columns `[..., M]`, or None.

        Returns:
            `[..., sum(dims) + M]`.
        """
        check_tensors(cats, nums)
        if cats is None:
            if get_list_modules(self, "tables") or nums is None:
                raise ValueError(f"cats is None, but there are {len(self.tables)} tables")
            cats = nums.new_empty((*nums.shape[:-1], 0), dtype=torch.int64)
        return self._embed_inputs(cats, nums, self.dropout if self.training else 0.0)

    def _call_tables(self, cats: Tensor, nums: Tensor | None, dropout_rate: float) -> Tensor:
        pairs = zip(get_list_modules(self, "tables"), cats.unbind(-1), strict=True)
        outputs = [table(indices) for table, indices in pairs]
        if outputs and dropout_rate:
            outputs = [F.dropout(torch.cat(outputs, -1), dropout_rate)]
        if nums is not None:
            outputs.append(nums)
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs, -1)

    def _embed_inputs(self, cats: Tensor, nums: Tensor | None, dropout_rate: float) -> Tensor:
        tables = get_list_modules(self, "tables")
        if not all(_is_unmodified_table(table) for table in tables):
            # Hooks and parametrizations, such as pruning's, run only if the table itself is called.
            dispatch.check_fallback_allowed("a table with hooks or parametrizations")
            return self._call_tables(cats, nums, dropout_rate)
        if dispatch.is_traced_for_backend():
            return self._call_tables(cats, nums, dropout_rate)
        padding_indices = [table.padding_idx for table in tables]
        weights = [get_tensor(table, "weight") for table in tables]
        is_sparse = [table.sparse for table in tables]
        if self._uses_sparse_grads_for_large_tables:
            lookup_count = cats.shape[:-1].numel()
            is_sparse = [
                padding_index is None
                and weight.numel() > _LARGE_TABLE_ELEMENTS
                and len(weight) > 4 * lookup_count > 0
                for weight, padding_index in zip(weights, padding_indices, strict=True)
            ]
        return ops.embedding(
            cats,
            nums,
            weights,
            dropout_rate,
            None if padding_indices.count(None) == len(tables) else padding_indices,
            is_sparse if any(is_sparse) else None,
        )

    def extra_repr(self) -> str:
        """The settings that `repr` shows."""
        return f"dropout={self.dropout}"


class UnfusedMultiEmbedding(MultiEmbedding):
    """The class that `unfuse` assigns: the same tables, run by PyTorch's ops."""

    def _embed_inputs(self, cats: Tensor, nums: Tensor | None, dropout_rate: float) -> Tensor:
        return self._call_tables(cats, nums, dropout_rate)


@contextmanager
def use_sparse_grads_for_large_tables(net: nn.Module) -> Iterator[None]:
    """Within the context, tables of `net` far larger than a batch have sparse gradients."""
    modules = [module for module in net.modules() if isinstance(module, MultiEmbedding)]
    for module in modules:
        module._uses_sparse_grads_for_large_tables = True
    try:
        yield
    finally:
        for module in modules:
            del module._uses_sparse_grads_for_large_tables

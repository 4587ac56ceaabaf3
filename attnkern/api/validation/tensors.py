"""Checks of the types, shapes and devices of tensors."""

import torch
from torch import Tensor

from attnkern.semantics import dtypes

_DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
INPUT_DTYPES = (*_DTYPES, *dtypes.FP8_DTYPES)
INDEX_DTYPES = (torch.int32, torch.int64)


def check_tensor(
    name: str, value: object, q: Tensor | None = None, dtypes: tuple[torch.dtype, ...] = _DTYPES, owner: str = "q"
) -> None:
    """That it is dense, has one of `dtypes`, and is on the device of `q` if that is given. `owner` names `q`."""
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; expected a torch.Tensor")
    if value.is_nested or value.layout != torch.strided:
        raise TypeError(f"{name} is a {'nested' if value.is_nested else value.layout} tensor; expected a dense one")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} has dtype {value.dtype}; expected one of {', '.join(map(str, dtypes))}")
    if q is not None and value.device != q.device:
        raise ValueError(f"{name} is on device {value.device}; expected {q.device}, the device of {owner}")


def check_writable(name: str, tensor: Tensor) -> None:
    """No two elements share their memory if each axis steps over all of those with smaller strides."""
    axes = [(stride, size) for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]
    overlaps = any(stride == 0 for stride, _ in axes)
    # Sorting would cost a graph its range of sizes.
    if not torch.compiler.is_compiling():
        extent = 1
        for stride, size in sorted(axes):
            overlaps = overlaps or stride < extent
            extent += (size - 1) * stride
    if overlaps and tensor.numel() != 0:
        raise ValueError(
            f"{name} has strides {tensor.stride()}; expected axes that do not overlap, since it is written"
        )
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires grad; expected a detached tensor, since it is written")


def checked_qkv(q: Tensor, k: Tensor, v: Tensor, axes: tuple[str, ...]) -> tuple[Tensor, Tensor, Tensor]:
    for name, tensor in (("q", q), ("k", k), ("v", v)):
        check_axes(name, tensor, q, axes)
    if not (fits_queries(k, q) and v.dtype == k.dtype):
        q, k, v = _in_one_dtype(q, k, v)
    if k.shape[:-3] != q.shape[:-3]:
        raise ValueError(f"k has batch size {k.shape[0]}; expected {q.shape[0]}, the batch size of q")
    check_heads(q, k, v, ("k", "v"), axes)
    return q, k, v


def check_axes(name: str, tensor: Tensor, q: Tensor, axes: tuple[str, ...]) -> None:
    check_tensor(name, tensor, q, INPUT_DTYPES)
    if tensor.ndim != len(axes):
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {len(axes)} dimensions, {_layout(axes)}")
    if tensor.shape[-1] == 0:
        raise ValueError(f"{name} has head dim 0; expected at least 1")


def check_heads(q: Tensor, k: Tensor, v: Tensor, names: tuple[str, str], axes: tuple[str, ...]) -> None:
    (heads, dim), (kv_heads, k_dim), (k_name, v_name) = q.shape[-2:], k.shape[-2:], names
    if k_dim != dim:
        raise ValueError(f"{k_name} has head dim {k_dim}; expected {dim}, the head dim of q")
    if kv_heads == 0 or heads % kv_heads:
        raise ValueError(
            f"{k_name} has {kv_heads} heads; expected a divisor of the {heads} heads of q (it is {_layout(axes)})"
        )
    if v.shape[:-1] != k.shape[:-1]:
        expected = ", ".join(map(str, k.shape[:-1]))
        raise ValueError(
            f"{v_name} has shape {tuple(v.shape)}; expected ({expected}, dim): that of {k_name}, but for the head dim"
        )


def check_qv(qv: Tensor, q: Tensor, v: Tensor) -> None:
    check_tensor("qv", qv, q, (q.dtype,))
    if qv.shape != (expected := (*q.shape[:-1], v.shape[-1])):
        raise ValueError(f"qv has shape {tuple(qv.shape)}; expected {expected}: that of q, with the head dim of v")


def checked_key_indices(indices: Tensor, q: Tensor, k: Tensor) -> Tensor:
    """For `q` as the caller gave it. They come back with a batch axis, and with a list for each KV head."""
    check_tensor("key_indices", indices, q, INDEX_DTYPES)
    tokens, kv_heads = tuple(q.shape[:-2]), k.shape[-2]
    if indices.ndim != q.ndim or indices.shape[:-2] != tokens or not broadcasts_to(indices.shape[-2:-1], (kv_heads,)):
        raise ValueError(
            f"key_indices has shape {tuple(indices.shape)}; expected ({', '.join(map(str, tokens))}, "
            f"{f'{kv_heads} or 1' if kv_heads > 1 else 1}, n): the leading axes of q, and then the KV heads"
        )
    indices = indices if indices.ndim == 4 else indices[None]
    return indices if indices.shape[2] == kv_heads else indices.expand(*indices.shape[:2], kv_heads, indices.shape[3])


def fits_queries(k: Tensor, q: Tensor) -> bool:
    """Keys have the dtype of the queries, or are fp8 beside wider ones."""
    return k.dtype == q.dtype or (k.dtype in dtypes.FP8_DTYPES and q.dtype not in dtypes.FP8_DTYPES)


def broadcasts_to(shape: tuple[int, ...], full: tuple[int, ...]) -> bool:
    fits = [size == 1 or size == whole for size, whole in zip(reversed(shape), reversed(full), strict=False)]
    return len(shape) <= len(full) and all(fits)


def _layout(axes: tuple[str, ...]) -> str:
    return f"[{', '.join(axes)}]"


def _in_one_dtype(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Under autocast a norm or a rotary embedding leaves q and k in float32, while v has 16 bits."""
    device = q.device.type
    if all(tensor.itemsize in (2, 4) for tensor in (q, k, v)) and dtypes.is_autocast_on(device):
        dtype = torch.get_autocast_dtype(device)
        return q.to(dtype), k.to(dtype), v.to(dtype)
    if not fits_queries(k, q):
        raise TypeError(f"k has dtype {k.dtype}; expected {q.dtype}, the dtype of q")
    raise TypeError(f"v has dtype {v.dtype}; expected {k.dtype}, the dtype of k")


def check_per_head(name: str, tensor: Tensor, q: Tensor, shapes: dict[str, tuple[int, ...]]) -> None:
    check_tensor(name, tensor, q)
    if tensor.shape not in shapes.values():
        expected = " or ".join(f"{label} = {shape}" for label, shape in shapes.items())
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {expected}")


def check_per_sequence(name: str, numbers: Tensor, q: Tensor, sequences: int) -> None:
    check_tensor(name, numbers, q, INDEX_DTYPES)
    if numbers.shape != (sequences,):
        raise ValueError(f"{name} has shape {tuple(numbers.shape)}; expected [batch] = ({sequences},)")


def check_page_table(name: str, table: Tensor, q: Tensor, rows: int | None) -> None:
    """With `rows` None, it may have any number of them."""
    check_tensor(name, table, q, INDEX_DTYPES)
    if table.ndim != 2 or (rows is not None and table.shape[0] != rows):
        raise ValueError(
            f"{name} has shape {tuple(table.shape)}; expected ({'rows' if rows is None else rows}, max_pages)"
        )


def check_offsets(name: str, offsets: Tensor, q: Tensor) -> None:
    check_tensor(name, offsets, q, INDEX_DTYPES)
    if offsets.ndim != 1 or offsets.shape[0] == 0:
        raise ValueError(f"{name} has shape {tuple(offsets.shape)}; expected [sequences + 1]")


def check_offset_pair(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor, q: Tensor) -> None:
    check_offsets("cu_seqlens_q", cu_seqlens_q, q)
    check_offsets("cu_seqlens_k", cu_seqlens_k, q)
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        raise ValueError(
            f"cu_seqlens_k has {cu_seqlens_k.shape[0]} offsets; expected {cu_seqlens_q.shape[0]}, as in cu_seqlens_q"
        )

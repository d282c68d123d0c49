"""Convolutions and pooling, as gathers of windows and matrix products, which lanes do well."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten
Sizes = Sequence[int]


class _Windows:
    """The windows that slide over the last axes of a tensor, whose lengths are `image`.

    Attributes:
        counts: The number of windows along each axis.
        places: (window size, windows), in the padded and flattened image.
    """

    def __init__(
        self, image: Sizes, size: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes = (1,)
    ) -> None:
        size, stride, padding, dilation = (
            list(given) * (len(image) // len(given))
            for given in (size, stride or size, padding, dilation)
        )
        self._padded = [length + 2 * pad for length, pad in zip(image, padding, strict=True)]
        self._widths = [pad for pad in reversed(padding) for _ in "<>"]
        places = torch.arange(math.prod(self._padded)).view(self._padded)
        for axis, (length, step, gap) in enumerate(zip(size, stride, dilation, strict=True)):
            places = places.unfold(axis, (length - 1) * gap + 1, step)[..., ::gap]
        self.counts = places.shape[: len(image)]
        self.places = places.reshape(math.prod(self.counts), -1).T

    def of(self, x: Tensor, fill: float = 0) -> Tensor:
        """Return the windows of `x`, as (..., window size, windows)."""
        padded = functional.pad(x, self._widths, value=fill) if any(self._widths) else x
        return padded.flatten(-len(self._padded))[..., self.places]

    def summed(self, windows: Tensor) -> Tensor:
        """Add each number of `windows` to the place that `of` takes it from."""
        total = windows.new_zeros(*windows.shape[:-2], math.prod(self._padded))
        total = total.index_add(-1, self.places.flatten(), windows.flatten(-2))
        return functional.pad(
            total.view(*total.shape[:-1], *self._padded), [-w for w in self._widths]
        )


def _patches(x: Tensor, windows: _Windows, groups: int) -> Tensor:
    """Return (groups, a group's channels × window size, rows × windows)."""
    by_group: Tensor = windows.of(x).unflatten(1, (groups, -1)).flatten(2, 3)
    return by_group.permute(1, 2, 0, 3).flatten(2)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Any:
    stride, padding, dilation, transposed, _, groups = options
    if transposed:
        return NotImplemented
    windows = _Windows(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    filters = weight.reshape(groups, len(weight) // groups, -1)
    result = filters.bmm(_patches(x, windows, groups)).flatten(0, 1)
    result = result if bias is None else result + bias[:, None]
    return result.unflatten(1, (len(x), *windows.counts)).transpose(0, 1).contiguous()


def _convolution_backward(outer: Tensor, x: Tensor, weight: Tensor, *options: Any) -> Any:
    _, stride, padding, dilation, transposed, _, groups, wanted = options
    if transposed:
        return NotImplemented
    windows = _Windows(x.shape[2:], weight.shape[2:], stride, padding, dilation)
    filters = weight.reshape(groups, len(weight) // groups, -1)
    flat = outer.transpose(0, 1).reshape(*filters.shape[:2], -1)
    patches = filters.mT.bmm(flat).view(x.shape[1], len(windows.places), len(x), -1)
    derivatives = (
        windows.summed(patches.permute(2, 0, 1, 3)),
        flat.bmm(_patches(x, windows, groups).mT).view(weight.shape),
        flat.sum(-1).flatten(),
    )
    return tuple(value if asked else None for value, asked in zip(derivatives, wanted, strict=True))


def _averaging(
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> tuple[_Windows, int] | None:
    """Return the windows of an average and its divisor, if all windows have the same."""
    if ceil_mode or (any(padding) and not count_include_pad):
        return None
    windows = _Windows(x.shape[-2:], size, stride, padding)
    return windows, divisor or len(windows.places)


def _avg_pool(x: Tensor, *options: Any) -> Any:
    if (found := _averaging(x, *options)) is None:
        return NotImplemented
    windows, divisor = found
    return (windows.of(x).sum(-2) / divisor).unflatten(-1, windows.counts)


def _avg_pool_backward(outer: Tensor, x: Tensor, *options: Any) -> Any:
    if (found := _averaging(x, *options)) is None:
        return NotImplemented
    windows, divisor = found
    shares = (outer / divisor).flatten(-2)[..., None, :]
    return windows.summed(shares.expand(*x.shape[:-2], *windows.places.shape))


def _max_pool(
    x: Tensor,
    size: Sizes,
    stride: Sizes = (),
    padding: Sizes = (0,),
    dilation: Sizes = (1,),
    ceil_mode: bool = False,
) -> Any:
    if ceil_mode:
        return NotImplemented
    windows = _Windows(x.shape[-2:], size, stride, padding, dilation)
    values, which = windows.of(x, -math.inf).max(-2)
    places = windows.of(torch.arange(x.shape[-2:].numel()).view(x.shape[-2:]))
    found = places[which, torch.arange(places.shape[1])]
    return values.unflatten(-1, windows.counts), found.unflatten(-1, windows.counts)


def _max_pool_backward(outer: Tensor, x: Tensor, *options: Any) -> Tensor:
    total = x.new_zeros(*x.shape[:-2], x.shape[-2:].numel())
    return total.scatter_add(-1, options[-1].flatten(-2), outer.flatten(-2)).view(x.shape)


RULES: dict[Any, Any] = {
    aten.avg_pool2d.default: _avg_pool,
    aten.avg_pool2d_backward.default: _avg_pool_backward,
    aten.convolution.default: _convolution,
    aten.convolution_backward.default: _convolution_backward,
    aten.max_pool2d_with_indices.default: _max_pool,
    aten.max_pool2d_with_indices_backward.default: _max_pool_backward,
}

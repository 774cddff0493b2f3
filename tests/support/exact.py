"""References in float64, written from definitions."""

import functools

import torch


def relative_error(actual, expected):
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    return float((actual - expected).norm() / expected.norm())


@functools.cache
def hadamard(size):
    """An entry is negative if its row and column, in base 4, have an odd number of digits that add up to 3."""
    index = torch.arange(size)
    count = sum((index[:, None] // 4**digit % 4 + index // 4**digit % 4 == 3).int() for digit in range(5))
    return (1 - 2 * (count % 2)).double() / size**0.5


def rotate_exactly(x, group):
    return (x.double().unflatten(-1, (-1, group)) @ hadamard(group).to(x.device)).flatten(-2)


def assert_like_attention(actual, query, key, value, mask=None):
    """Tensors are [batch, tokens, heads, head size]."""
    exact = (x.double().transpose(1, 2) for x in (query, key, value))
    expected = torch.nn.functional.scaled_dot_product_attention(*exact, mask, enable_gqa=True).transpose(1, 2)
    assert torch.cosine_similarity(actual.double().flatten(), expected.flatten(), 0) >= 0.999
    assert relative_error(actual, expected) < 0.05

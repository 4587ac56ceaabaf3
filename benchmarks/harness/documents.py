"""Lengths of packed documents. Plain Python draws them, so no library's version can change them."""

import functools
import math
import random
import statistics

_HALVINGS = 30
_WIDEST_SIGMA = 8.0


@functools.cache
def document_lengths(count: int, mean: int, variation: float, *, normal: bool = False) -> tuple[int, ...]:
    """Shuffled quantiles of a log-normal, or of a normal cut off at one token, with that mean and deviation ÷ mean.

    The mean is exact. A random sample would miss a high coefficient of variation by far, since its few longest
    documents decide it.
    """
    scores = [statistics.NormalDist().inv_cdf((rank + 0.5) / count) for rank in range(count)]
    low, high = 0.0, _WIDEST_SIGMA
    for _ in range(_HALVINGS):
        sigma = (low + high) / 2
        shares = [max(0.0, 1 + sigma * score) if normal else math.exp(sigma * score) for score in scores]
        if statistics.pstdev(shares) < variation * statistics.fmean(shares):
            low = sigma
        else:
            high = sigma
    if high == _WIDEST_SIGMA:
        raise ValueError(f"lengths cannot reach a coefficient of variation of {variation:g} in a batch of {count}")
    tokens_per_share = mean / statistics.fmean(shares)
    lengths = [max(1, round(share * tokens_per_share)) for share in shares]
    lengths[-1] += count * mean - sum(lengths)
    # Of this generator's methods, Python promises only of `random` that it never changes.
    generator = random.Random(0)
    return tuple(sorted(lengths, key=lambda _: generator.random()))

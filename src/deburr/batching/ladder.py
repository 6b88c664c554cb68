"""The batch sizes worth trying for N items: ceil(N/n) for n = 1, 2, 3, ...

Any other size needs as many batches as the rung below it, and more memory.
"""

# Past ten batches a failure skips rungs, so that a huge N costs few attempts.
_STRIDE = 1.2


def _ceil_div(total: int, parts: int) -> int:
    return -(-total // parts)


def rung_within(total: int, limit: int) -> int:
    """The largest rung that is at most `limit`."""
    return _ceil_div(total, _ceil_div(total, max(limit, 1)))


def rung_above(total: int, size: int) -> int:
    """The smallest rung that is over `size`, or `total`."""
    return _ceil_div(total, max(_ceil_div(total, size) - 1, 1))


def rung_after_failure(total: int, size: int) -> int:
    """The rung to try when `size` failed and no smaller size is known to fit."""
    skipped = _ceil_div(total, int(_ceil_div(total, size) * _STRIDE))
    return min(skipped, rung_within(total, size - 1))

"""Numbers and shapes as they appear in reports and errors."""

import math
from collections.abc import Sequence


def format_shape(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape))


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def format_bytes(count: int) -> str:
    if count >= 2**60:
        return f"10^{math.floor(math.log10(count))} bytes"
    power = max(0, (count.bit_length() - 1) // 10)
    return f"{count / 1024**power:.4g} {('bytes', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB')[power]}"

"""Units, and sizes in bytes as people write them."""

UNITS = ("B", "KiB", "MiB", "GiB", "TiB")
MIB = 2**20
GIB = 2**30
BYTES_PER_US_AT_1_GBPS = 1e3


def size(size_bytes: int) -> str:
    """In the largest unit that it fills, such as `1.5 MiB`."""
    log2_bytes = max(size_bytes, 1).bit_length() - 1
    power = min(log2_bytes // 10, len(UNITS) - 1)
    return f"{size_bytes / 1024**power:.4g} {UNITS[power]}"

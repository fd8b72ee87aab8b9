"""Makes nccl-tests output for the tests, from a made-up sweep."""

from statistics import fmean

TIMES = {1024: (12.5, 12.25), 2**20: (81.5, 80.75), 2**30: (9410.0, 9402.0)}
HOST = "7f3a91c0"
DEBUG = f"{HOST}:41:57 [0] NCCL INFO "
COLUMNS = "size count type redop root time algbw busbw #wrong time algbw busbw #wrong"


def block(size, time_us, wrong="0", factor=1.5, unit=1):
    algbw = size / time_us / 1e3
    return f"  {time_us / unit:7g}  {algbw:6.2f}  {factor * algbw:6.2f}  {wrong:>6}"


def log(
    columns=COLUMNS, lead="float     sum      -1", program="all_reduce_perf", between="", end="", times=TIMES, **how
):
    """Four ranks on two nodes. `between` comes after each piece of a row, and `end` after the row."""
    lines = [f"# Collective test starting: {program}"] * bool(program)
    lines += ["# nThread 1 nGpus 1 minBytes 1024 maxBytes 1073741824 iters: 20 agg iters: 1 validation: 1", "#"]
    lines += [
        f"#  Rank {r:2} Group  0 Pid {40 + r:6} on {HOST[: 8 - r // 2]} device  0 [0x1b] Some GPU" for r in range(4)
    ]
    lines += ["#", f"#   {columns}", "#   (B)  (elements)  (us)  (GB/s)"]
    for size, pair in times.items():
        pieces = [f"{size:12}  {size // 4:12}     {lead}", *(block(size, time_us, **how) for time_us in pair)]
        lines.append("".join(piece + between for piece in pieces) + end)
    average = fmean(how.get("factor", 1.5) * size / t / 1e3 for size, pair in times.items() for t in pair)
    return "\n".join([*lines, "# Out of bounds values : 0 OK", f"# Avg bus bandwidth    : {average:g} ", "#", ""])


def prefixed(text, prefix):
    return "".join(prefix + line for line in text.splitlines(keepends=True))

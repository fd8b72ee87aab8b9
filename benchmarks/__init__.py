"""Measurements behind the figures in the docs. Run each as `python -m benchmarks.NAME`, on an idle machine."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

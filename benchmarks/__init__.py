"""Measurements behind the figures in the docs. `make bench` runs them all, and wants an idle machine."""

import os

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

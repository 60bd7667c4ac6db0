"""Measurements behind docs/performance.md. Run each as `python -m benchmarks.NAME` from the repository's root."""

import mlx_dgemma  # noqa: F401 (before mlx, so that OpenBLAS is loaded first)

"""A clean exit for threads that use MLX.

MLX keeps streams and compiled functions for each thread. Left alone they are freed after the thread has left Python,
which aborts the process if that is ending just then.
"""

import threading

import mlx.core as mx

_local = threading.local()


class _Cleanup:
    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __del__(self) -> None:
        if threading.get_ident() == self._thread:  # a daemon's locals are dropped by the main thread
            mx.clear_streams()


def clean_up_at_thread_exit() -> None:
    """Python drops a thread's locals on that thread, before `join` returns. MLX sees to the main thread itself."""
    if not hasattr(_local, "cleanup") and threading.current_thread() is not threading.main_thread():
        _local.cleanup = _Cleanup()

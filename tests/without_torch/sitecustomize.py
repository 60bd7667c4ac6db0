"""Hides torch from a process that has this folder on its PYTHONPATH."""

import sys

sys.modules["torch"] = None

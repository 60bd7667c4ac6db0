"""Says in one line what the kernels' tests run on. It fails where Metal is present and refuses a kernel."""

import sys

import mlx.core as mx

from mlx_dgemma.system.device import chip_name, dtype_name

from . import HAS_METAL, all_kernels

if not HAS_METAL:
    print("Metal did not run: MLX used the CPU, and the kernels' source ran through a C++ compiler.")
    sys.exit()
checks = [(kernel, dtype) for kernel in all_kernels() for dtype in (mx.float32, mx.float16, mx.bfloat16)]
faults = [f"{each.name} in {dtype_name(dtype)}: {fault}" for each, dtype in checks if (fault := each.find_fault(dtype))]
print(f"Metal ran, on {chip_name()}. Kernels passed {len(checks) - len(faults)} of {len(checks)} checks.", *faults)
sys.exit(1 if faults else 0)

"""What a result says about the machine and the weights that it came from."""

import platform
import re
import subprocess
import sys
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

from ... import __version__
from ...weights.checkpoint import check_quantization_config, read_headers
from ...weights.quantization import Scheme, stored_schemes


def versions(*packages: str) -> dict[str, str]:
    system = f"macOS {platform.mac_ver()[0]}" if sys.platform == "darwin" else platform.platform(terse=True)
    found = {name: metadata.version(name) for name in packages}
    return {"mlx-dgemma": __version__, **found, "python": platform.python_version(), "system": system}


def processor_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    info = Path("/proc/cpuinfo")
    named = re.search(r"^model name\s*: (.+)$", info.read_text(), re.MULTILINE) if info.is_file() else None
    return named[1] if named else platform.machine()


def read_schemes(folder: Path) -> dict[str, Scheme]:
    return stored_schemes(check_quantization_config(folder), read_headers(folder))


def describe_quantization(schemes: Mapping[str, Scheme]) -> str | None:
    """Such as "4-bit affine/64 + 8-bit affine/64": each scheme in use, with its group size."""
    used = sorted({(scheme.bits, scheme.mode, scheme.group_size) for scheme in schemes.values()})
    return " + ".join(f"{bits}-bit {mode}/{group}" for bits, mode, group in used) or None

"""How soon `generate` prints its first byte, alone and with the model kept loaded.

`python -m benchmarks.first_output [MODEL]`. The default is the tests' small trained model, where starting up is nearly
all of the time. The two ways take turns, so that a busy machine slows both.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

SAMPLE = Path(__file__).parents[1] / "tests/samples/scribe"
COMMAND = [sys.executable, "-m", "mlx_dgemma"]
TARGET = 0.25
ROUNDS = 11


def first_output(model: str, *flags: str) -> tuple[float, bytes]:
    """The seconds until the first byte, and the whole reply."""
    arguments = [*COMMAND, "generate", "--model", model, "-p", "count 60 to 80", "--seed", "0", "-m", "64", "-q"]
    began = time.perf_counter()
    with subprocess.Popen([*arguments, *flags], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        first = process.stdout.read(1)
        seconds = time.perf_counter() - began
        reply = first + process.stdout.read()
    if process.returncode:
        raise SystemExit(f"generate ended with status {process.returncode}.")
    return seconds, reply


def main(model: str) -> bool:
    with tempfile.TemporaryDirectory() as state:
        os.environ["XDG_STATE_HOME"] = os.environ["XDG_CONFIG_HOME"] = state  # so that `stop` ends only this server
        try:
            first_output(model, "--keep-alive", "10m")
            rounds = [(first_output(model, "--no-server"), first_output(model)) for _ in range(ROUNDS)]
        finally:
            subprocess.run([*COMMAND, "stop"], check=True, capture_output=True)
    medians = []
    for name, runs in zip(("Alone", "Kept loaded"), zip(*rounds, strict=True), strict=True):
        times = [seconds for seconds, _ in runs]
        medians.append(median(times))
        print(f"{name}: {medians[-1]:.2f} s (median of {ROUNDS}, from {min(times):.2f} to {max(times):.2f})")
    ratio, is_same = medians[1] / medians[0], len({reply for runs in rounds for _, reply in runs}) == 1
    print(f"Ratio: {ratio:.2f}, target at most {TARGET}. The replies {'are the same' if is_same else 'DIFFER'}.")
    return ratio <= TARGET and is_same


if __name__ == "__main__":
    sys.exit(0 if main(sys.argv[1] if len(sys.argv) > 1 else str(SAMPLE)) else 1)

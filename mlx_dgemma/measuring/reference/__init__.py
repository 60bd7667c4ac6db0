"""The reference, `transformers` on CUDA, MPS or the CPU. Nothing here imports MLX, and nothing else imports torch."""

from importlib.util import find_spec as _find_spec

for _package in ("torch", "accelerate"):
    if _find_spec(_package) is None:
        raise OSError(
            f"The reference needs {_package}, which is not installed. Install the extra, with pip install "
            "'.[reference]' in the project's folder, or run the reference on another machine and bring its file here."
        )

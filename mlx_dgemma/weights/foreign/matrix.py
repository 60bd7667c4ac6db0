"""One matrix of another library's safetensors checkpoint, and the tensors that make it up."""

from collections.abc import Collection, Iterator

from ..checkpoint import FLOAT_TYPES, Tensor
from ..layout import check_tensor
from ..quantization import Scheme
from ..source import Slab, plain_slabs


class MissingTensorError(LookupError):
    """Its argument is the tensor's name."""


class Matrix:
    """Unquantized, unless a subclass says otherwise. Making one takes its tensors out of `tensors`."""

    form: str | None = None
    scheme: Scheme | None = None  # where MLX can hold the codes as they are

    def __init__(self, tensors: dict[str, Tensor], name: str, shape: tuple[int, ...]) -> None:
        self.tensor = take(tensors, name, FLOAT_TYPES, shape)

    def slabs(self) -> Iterator[Slab]:
        return plain_slabs(self.tensor)

    def global_scale(self) -> float:
        return 1.0

    def check_scales(self) -> None:
        return


def take(tensors: dict[str, Tensor], name: str, types: Collection[str], *shapes: tuple[int, ...]) -> Tensor:
    """The tensor may have any of `shapes`."""
    if name not in tensors:
        raise MissingTensorError(name)
    tensor = tensors.pop(name)
    remedy = "Of other libraries' formats, FP8 (E4M3, scaled by row or by tensor) and NVFP4 can be converted."
    check_tensor(tensor, tensor.shape if tensor.shape in shapes else shapes[0], types, remedy)
    return tensor

"""From a canvas's last hidden states to what the sampler needs of its logits, in one wait for the GPU."""

import mlx.core as mx
import numpy as np

from ..model.transformer import Network
from ..system.device import dtype_name
from .canvas import Prediction
from .conditioning import condition
from .logprobs import TokenLogprob, as_token_logprobs
from .vocabulary import read_logits, read_logprobs


class Reading:
    """`allowed` is a mask as `read_logits` takes it. With `greedy`, each row's sample is its likeliest token.

    Several machines each read a share of the rows.
    """

    def __init__(
        self,
        network: Network,
        hidden: mx.array,
        temperature: float,
        uniforms: np.ndarray,
        greedy: bool = False,
        allowed: mx.array | None = None,
    ) -> None:
        self._network = network
        self._share = share = network.group.share_rows(len(hidden))
        self._output = output = read_logits(
            network.head(share.own(hidden)),
            network.config.text.softcap,
            mx.array(temperature),
            mx.array(share.own(uniforms)),
            share.own(allowed),
            kernel=network.variants.vocabulary_kernel,
        )
        mx.eval(output)
        sampled = output.argmax if greedy else output.sampled
        *predicted, needed = map(np.array, share.gather([output.argmax, sampled, output.entropy, output.needed]))
        self.prediction = Prediction(*predicted)
        self.needed = needed  # by row, how many of the likeliest tokens self-conditioning has to mix
        require_finite(network, bool(np.isfinite(self.prediction.entropy).all()))

    @property
    def logits(self) -> mx.array:
        """Before the softcap."""
        return self._output.distribution.logits

    def conditioning(self) -> mx.array:
        """Each row's expected embedding, lazily."""
        return self._share.gather(condition(self._network, self._output, self._share.own(self.needed)))

    def logprobs(self, alternatives: int) -> list[TokenLogprob]:
        """Of each row's likeliest token."""
        softcap, kernel = self._network.config.text.softcap, self._network.variants.vocabulary_kernel
        arrays = read_logprobs(self.logits, softcap, self._output.argmax, alternatives, kernel=kernel)
        return as_token_logprobs(self.prediction.argmax.tolist(), self._share.gather(arrays))


def require_finite(network: Network, finite: bool) -> None:
    if not finite:
        wider = {mx.float16: "bfloat16", mx.bfloat16: "float32"}.get(network.dtype)
        remedy = f"Load it with dtype={wider!r} (--dtype {wider}). If that fails too, the" if wider else "The"
        raise ValueError(
            f"The model gave NaN or infinite logits with dtype {dtype_name(network.dtype)}. "
            f"{remedy} weights are damaged: download or convert them again."
        )

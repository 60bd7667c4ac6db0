"""The layer stack, which serves the causal pass and the canvas pass alike. Its tree has the checkpoint's names."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..config.model import ModelConfig, TextConfig
from ..config.tuning import Variants
from .attention import Attention
from .cache import Block, Cache
from .feed_forward import MLP, Experts, Router
from .group import ALONE, Group
from .kernels.norms import add_attention, add_feed_forward
from .products import join_products, mix_embeddings, project_to_vocabulary
from .segments import CanvasSegment, CausalSegment, Segment, causal_rows
from .vision import Vision

# Flat probabilities are subnormal in float16, so they enter a product multiplied by this.
PROBABILITY_SCALE = 1024.0
_LAYERS_QUEUED_AT_ONCE = 4


class Pass(NamedTuple):
    """Lazy: what a caller drops is never computed, such as the rest of the last layer in a prefill."""

    hidden: mx.array  # [rows, hidden], after the final norm
    blocks: list[tuple[Block, ...]]  # by segment, then by layer
    layer_outputs: list[mx.array]
    segments: Sequence[Segment]
    config: TextConfig

    def extended(self, index: int, rows: int | None = None) -> Cache:
        """The cache of causal segment `index` with its first `rows` rows, or all. The segment's own stays valid."""
        segment = self.segments[index]
        if rows == 0:
            return segment.cache
        return segment.cache.extended(self.config, self.blocks[index], rows or segment.width)


def softcapped(logits: mx.array, softcap: float | mx.array) -> mx.array:
    return mx.tanh(logits.astype(mx.float32) / softcap) * softcap


def _only_keys_are_used(segments: Sequence[Segment]) -> bool:
    return all(isinstance(segment, CausalSegment) and segment.keys_only for segment in segments)


class Layer(nn.Module):
    """In a `group` of several, its attention and its MLPs are a share of the model's, and give partial sums."""

    def __init__(self, config: TextConfig, index: int, group: Group) -> None:
        super().__init__()
        self.group, self.is_last = group, index == len(config.layers) - 1
        self.self_attn = Attention(config, index)
        self.mlp = MLP(config)
        self.router = Router(config)
        self.experts = Experts(config)
        self.layer_scalar = mx.ones(1)
        size, eps = config.hidden_size, config.rms_norm_eps
        self.input_layernorm = nn.RMSNorm(size, eps)
        self.post_attention_layernorm = nn.RMSNorm(size, eps)
        self.pre_feedforward_layernorm = nn.RMSNorm(size, eps)
        self.pre_feedforward_layernorm_2 = nn.RMSNorm(size, eps)
        self.post_feedforward_layernorm_1 = nn.RMSNorm(size, eps)
        self.post_feedforward_layernorm_2 = nn.RMSNorm(size, eps)
        self.post_feedforward_layernorm = nn.RMSNorm(size, eps)

    def __call__(
        self, x: mx.array, segments: Sequence[Segment], scalar: mx.array, variants: Variants
    ) -> tuple[mx.array, list[Block]]:
        attended, blocks = self.self_attn(self.input_layernorm(x), segments, variants)
        if self.is_last and _only_keys_are_used(segments):
            return x, blocks  # its output will be dropped, and neither a sum over ranks nor a read from disk is lazy
        group, kernel, eps = self.group, variants.norms_kernel, self.input_layernorm.eps
        norms = self.post_attention_layernorm, self.pre_feedforward_layernorm, self.pre_feedforward_layernorm_2
        weights = [*(norm.weight for norm in norms), self.router.scale]
        x, for_shared, for_routed, for_router = add_attention(kernel, x, group.all_sum(attended), weights, eps)
        shared, (chosen, shares) = self.mlp(for_shared), self.router(for_router, variants)
        if self.experts.reads_from_disk:
            mx.async_eval(chosen)  # first, so that the reads start while the shared MLP computes
            mx.async_eval(shared)
        routed = self.experts(for_routed, chosen, shares, variants)
        shared, routed = group.all_sum_each(shared, routed)
        norms = self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2, self.post_feedforward_layernorm
        return add_feed_forward(kernel, x, shared, routed, [norm.weight for norm in norms], scalar, eps), blocks


class SelfConditioning(MLP):
    def __init__(self, config: TextConfig) -> None:
        super().__init__(config)
        self.pre_norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)

    def apply_to(self, embeddings: mx.array, conditioning: mx.array | None) -> mx.array:
        # The first step's signal is zero, and so is what the MLP makes of it; the norm still applies.
        if conditioning is not None:
            embeddings = embeddings + self(self.pre_norm(conditioning))
        return mx.fast.rms_norm(embeddings, None, self.pre_norm.eps)


class Decoder(nn.Module):
    def __init__(self, config: TextConfig, group: Group) -> None:
        super().__init__()
        self.embed_tokens = nn.Embedding(config.vocab_size, config.hidden_size)
        self.self_conditioning = SelfConditioning(config)
        self.layers = [Layer(config, index, group) for index in range(len(config.layers))]
        self.norm = nn.RMSNorm(config.hidden_size, config.rms_norm_eps)


class Network(nn.Module):
    """The layers, with random weights until `weights/loading.py` fills them.

    In a `group` of several processes it is one's share, and `config` counts that share's heads.
    """

    def __init__(
        self,
        config: ModelConfig,
        dtype: mx.Dtype = mx.float32,
        group: Group = ALONE,
        read_vision: Callable[[], Vision] | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self.dtype = dtype
        self.group = group
        self.variants = Variants()
        scalars = [{"layer_scalar": mx.ones(1)} for _ in config.text.layers]
        self.model: dict[str, Any] = {
            "decoder": Decoder(config.text, group),
            "encoder": {"language_model": {"layers": scalars}},
        }
        # Keys in a prompt cache belong to this token. Whatever changes the weights must replace it.
        self.identity = object()
        self._read_vision = read_vision
        self._vision: Vision | None = None

    @property
    def decoder(self) -> Decoder:
        return self.model["decoder"]

    def join_products(self, evaluate: bool = True) -> None:
        """Make one product of those that share an input. Evaluated a few at a time, they never double the memory."""
        for module in self.decoder.modules():
            if hasattr(module, "joinable"):
                join_products(module, evaluate)

    @property
    def holds_vision(self) -> bool:
        return self._vision is not None

    def vision(self) -> Vision:
        """The tower is read with the first image."""
        if self._vision is None:
            assert self._read_vision is not None
            self._vision = self._read_vision()
        return self._vision

    def drop_vision(self) -> None:
        """Until the next image."""
        self._vision = None

    def image_features(self, pixels: mx.array) -> mx.array:
        """Evaluated, so that images go through the tower one at a time: its temporaries are large."""
        mx.eval(features := self.vision()(pixels))
        return features

    @property
    def images_are_bidirectional(self) -> bool:
        return self.config.vision is not None and self.config.vision.bidirectional

    def two_way_spans(self, images: Sequence[tuple[int, mx.array]]) -> tuple[tuple[int, int], ...]:
        """The (start, stop) rows inside which a causal pass attends both ways. `images` are as `embed` takes them."""
        return tuple((start, start + len(features)) for start, features in images if self.images_are_bidirectional)

    def embed(self, tokens: mx.array, images: Sequence[tuple[int, mx.array]] = ()) -> mx.array:
        """An image is its first row and its features, which replace its placeholders."""
        x = self.decoder.embed_tokens(tokens).astype(self.dtype) * self.config.text.hidden_size**0.5
        for start, features in images:
            x[start : start + len(features)] = features.astype(self.dtype)
        return x

    def embed_canvas(self, tokens: mx.array, conditioning: mx.array | None) -> mx.array:
        return self.decoder.self_conditioning.apply_to(self.embed(tokens), conditioning)

    def soft_embed(self, scaled_probabilities: mx.array) -> mx.array:
        """The expected embedding, from [rows, vocab] probabilities times `PROBABILITY_SCALE`."""
        return self.unscale(mix_embeddings(self.decoder.embed_tokens, scaled_probabilities.astype(self.dtype)))

    def unscale(self, mixed: mx.array) -> mx.array:
        """From a sum of table rows, weighted by scaled probabilities, to the scale of `embed`."""
        return mixed * (self.config.text.hidden_size**0.5 / PROBABILITY_SCALE)

    def forward(self, x: mx.array, segments: Sequence[Segment]) -> Pass:
        """Projections and experts run on all rows together; attention runs per segment."""
        for segment in segments:
            if segment.after is None:
                segment.cache.reserve(self.config.text, x.dtype, segment.keys)
        blocks_by_layer, outputs = [], []
        eager = all(isinstance(segment, CausalSegment) and segment.eager for segment in segments)
        with self.group.in_step([(each.start, each.width) for each in segments], _only_keys_are_used(segments)):
            for index in range(len(self.decoder.layers)):
                x, blocks = self.run_layer(index, x, segments)
                blocks_by_layer.append(blocks)
                if self.group.count == 1:  # with more, the outputs are computed already, and would take memory
                    outputs.append(x)
                if eager and index % _LAYERS_QUEUED_AT_ONCE == 0:
                    mx.async_eval(x)
        return Pass(self.decoder.norm(x), list(zip(*blocks_by_layer, strict=True)), outputs, segments, self.config.text)

    def run_layer(self, index: int, x: mx.array, segments: Sequence[Segment]) -> tuple[mx.array, list[Block]]:
        return self.decoder.layers[index](x, segments, self._layer_scalar(index, segments), self.variants)

    def _layer_scalar(self, index: int, segments: Sequence[Segment]) -> mx.array:
        """The only weight that differs between causal rows and a canvas's: [1], or [rows, 1] in a pass of both."""
        causal = self.model["encoder"]["language_model"]["layers"][index]["layer_scalar"]
        canvas = self.decoder.layers[index].layer_scalar
        if isinstance(is_causal := causal_rows(segments), bool):
            return causal if is_causal else canvas
        return mx.where(is_causal, causal, canvas)

    def head(self, hidden: mx.array) -> mx.array:
        """Logits before the softcap, in the model's type."""
        return project_to_vocabulary(self.decoder.embed_tokens, hidden)

    def extend(self, cache: Cache, tokens: mx.array, images: Sequence[tuple[int, mx.array]] = ()) -> Cache:
        """The causal pass: prefill and commit alike. `images` are as `embed` takes them."""
        segment = CausalSegment(cache, tokens.size, images=self.two_way_spans(images), keys_only=True)
        return self.forward(self.embed(tokens, images), [segment]).extended(0)

    def predict(self, cache: Cache, canvas: mx.array, conditioning: mx.array | None = None) -> mx.array:
        """The canvas pass, which leaves the cache as long as it is: [canvas, vocab] logits, before the softcap."""
        result = self.forward(self.embed_canvas(canvas, conditioning), [CanvasSegment(cache, canvas.size)])
        return self.head(result.hidden)

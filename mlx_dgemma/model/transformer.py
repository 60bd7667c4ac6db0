"""The layer stack, which serves the causal pass and the canvas pass alike. Its tree has the checkpoint's names."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import mlx.core as mx
import mlx.nn as nn

from ..config.model import ModelConfig, TextConfig
from ..config.tuning import Variants
from ..system.device import fuses_kernels
from .attention import Attention
from .cache import Block, Cache
from .compiled import CompiledLayers, Stages, repeats
from .feed_forward import MLP, Experts, Router
from .group import ALONE, Group
from .kernels.norms import add_attention, add_feed_forward
from .products import join_products, mix_embeddings, project_to_vocabulary
from .segments import CausalSegment, Layout, Segment
from .vision import Vision

# Flat probabilities are subnormal in float16, so they enter a product multiplied by this.
PROBABILITY_SCALE = 1024.0
# An eager pass goes to the GPU after each of these layers. Each part keeps it busy while Python builds the next.
_SUBMIT_AFTER_LAYERS = (0, 1, 2, 4, 8)


class Pass(NamedTuple):
    """Lazy: what a caller drops is never computed, such as the rest of the last layer in a prefill."""

    hidden: mx.array  # [rows, hidden], after the final norm
    blocks: list[tuple[Block, ...]]  # by segment, then by layer
    segments: Sequence[Segment]
    config: TextConfig

    def extended(self, index: int, rows: int | None = None) -> Cache:
        """The cache of causal segment `index` with its first `rows` rows, or all. The segment's own stays valid."""
        segment = self.segments[index]
        if rows == 0:
            return segment.cache
        return segment.cache.extended(self.config, self.blocks[index], rows or segment.width)


class _PassPlan(NamedTuple):
    """What is decided once for a pass, and not in each layer."""

    layers: Sequence[Stages]
    positions: mx.array  # of each row in its text
    keys_only: bool  # whether only the caches want its rows


def softcapped(logits: mx.array, softcap: float | mx.array) -> mx.array:
    return mx.tanh(logits.astype(mx.float32) / softcap) * softcap


class Layer(nn.Module):
    """Three stages: `before_attention`, `self_attn.attend` and `after_attention`. Only the second sees a cache.

    In a `group` of several, its attention and its MLPs are a share of the model's, and give partial sums.
    """

    def __init__(self, config: TextConfig, index: int, group: Group) -> None:
        super().__init__()
        self.group = group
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

    def before_attention(self, layout: Layout, x: mx.array, positions: mx.array) -> list[list[mx.array]]:
        """Each segment's queries, keys and values."""
        return self.self_attn.split(self.input_layernorm(x), positions, layout)

    def after_attention(self, layout: Layout, causal_scalar: mx.array, x: mx.array, heads: list[mx.array]) -> mx.array:
        """The layer's output, from its input `x` and each segment's attended `heads`."""
        _, is_causal, variants = layout
        group, kernel, eps = self.group, variants.norms_kernel, self.input_layernorm.eps
        attended = group.all_sum(self.self_attn.merge(heads, layout))
        norms = self.post_attention_layernorm, self.pre_feedforward_layernorm, self.pre_feedforward_layernorm_2
        weights = [*(norm.weight for norm in norms), self.router.scale]
        x, for_shared, for_routed, for_router = add_attention(kernel, x, attended, weights, eps)

        shared = self.mlp(for_shared, is_causal)
        chosen, shares = self.router(for_router, variants, is_causal)
        if self.experts.reads_from_disk:
            mx.async_eval(chosen)  # first, so that the reads start while the shared MLP computes
            mx.async_eval(shared)
        routed = self.experts(for_routed, chosen, shares, variants)
        shared, routed = group.all_sum_each(shared, routed)

        # The scalar is the only weight that differs between causal rows and a canvas's.
        if isinstance(is_causal, bool):
            scalar = causal_scalar if is_causal else self.layer_scalar
        else:
            scalar = mx.where(is_causal, causal_scalar, self.layer_scalar)
        norms = self.post_feedforward_layernorm_1, self.post_feedforward_layernorm_2, self.post_feedforward_layernorm
        return add_feed_forward(kernel, x, shared, routed, [norm.weight for norm in norms], scalar, eps)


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
        # Cached keys and compiled layers belong to this token. Whatever changes the weights must replace it.
        self.identity = object()
        self._compiled = CompiledLayers()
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

    def forget_compiled_layers(self) -> None:
        """After a layer's experts were exchanged for equal ones: each thread's compiled layers hold the old arrays."""
        self._compiled = CompiledLayers()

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

    def forward(self, x: mx.array, segments: Sequence[Segment], eager: bool = False) -> Pass:
        """Projections and experts run on all rows together; attention runs per segment.

        An `eager` pass has a caller who waits for it. Its layers are compiled where that pays, and the GPU starts on
        the first while Python builds the rest, so it cannot be traced or differentiated.
        """
        for segment in segments:
            if segment.after is None:
                segment.cache.reserve(self.config.text, x.dtype, segment.keys)
        plan, blocks_by_layer = self._plan(segments, eager), []
        with self.group.in_step([(each.start, each.width) for each in segments], plan.keys_only):
            for index in range(len(plan.layers)):
                x, blocks = self.run_layer(index, x, segments, plan)
                blocks_by_layer.append(blocks)
                if eager and index in _SUBMIT_AFTER_LAYERS:
                    mx.async_eval(x)
        return Pass(self.decoder.norm(x), list(zip(*blocks_by_layer, strict=True)), segments, self.config.text)

    def run_layer(
        self, index: int, x: mx.array, segments: Sequence[Segment], plan: _PassPlan | None = None
    ) -> tuple[mx.array, list[Block]]:
        """Its output, and each segment's keys and values."""
        layers, positions, keys_only = plan or self._plan(segments, eager=False)
        before_attention, attention, after_attention = layers[index]
        heads, blocks = attention.attend(index, before_attention(x, positions), segments, self.variants)
        if keys_only and index == len(layers) - 1:
            return x, blocks  # its output will be dropped, and neither a sum over ranks nor a read from disk is lazy
        return after_attention(x, heads), blocks

    def _plan(self, segments: Sequence[Segment], eager: bool) -> _PassPlan:
        layout = Layout.of(segments, self.variants)
        if eager and self.variants.compiled_layers and repeats(layout) and fuses_kernels():
            layers = self._compiled.get(self.identity, layout, partial(self._stages, compiled=True))
        else:
            layers = self._stages(layout, compiled=False)
        keys_only = all(isinstance(segment, CausalSegment) and segment.keys_only for segment in segments)
        return _PassPlan(layers, mx.concatenate([segment.offsets for segment in segments]), keys_only)

    def _stages(self, layout: Layout, compiled: bool) -> list[Stages]:
        stages = []
        for layer, causal in zip(self.decoder.layers, self.model["encoder"]["language_model"]["layers"], strict=True):
            before: Callable[..., Any] = partial(layer.before_attention, layout)
            after: Callable[..., Any] = partial(layer.after_attention, layout)
            if compiled:
                before = self._compiled.half(layer, "before_attention", layout)
                if self.group.count == 1 and not layer.experts.reads_from_disk:  # the others wait for the GPU inside it
                    after = self._compiled.half(layer, "after_attention", layout)
            stages.append(Stages(before, layer.self_attn, partial(after, causal["layer_scalar"])))
        return stages

    def head(self, hidden: mx.array) -> mx.array:
        """Logits before the softcap, in the model's type."""
        return project_to_vocabulary(self.decoder.embed_tokens, hidden)

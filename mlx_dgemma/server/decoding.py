"""A request's decoding options: its own fields over the server's defaults, without those that do not apply."""

from dataclasses import replace
from typing import Any

from ..config.sampler import SAMPLER_FIELDS, SamplerConfig
from ..engine.options import CAUSAL_OPTIONS, unused_options
from .errors import unsupported
from .fields import Body, GenerationBody, PredictedOutput
from .settings import Settings


def sampler_fields(body: Body) -> dict[str, Any]:
    return body.model_dump(include=set(SAMPLER_FIELDS), exclude_none=True)


def read_decoding(body: GenerationBody, settings: Settings) -> tuple[dict[str, Any], list[str]]:
    """The library's options, and the fields without effect. Clients send those unasked, so they are not refused."""
    decoding = body.decoding or settings.decoding
    given = body.model_dump(include=set(CAUSAL_OPTIONS), exclude_none=True)
    if isinstance(body.prediction, PredictedOutput):
        content = body.prediction.content
        given["prediction"] = content if isinstance(content, str) else "".join(part.text for part in content)
    if not body.logit_bias:
        given.pop("logit_bias", None)
    elif decoding == "diffusion":  # ignoring it would change what the answer means
        raise unsupported("logit_bias", "diffusion cannot force or ban tokens. Set decoding to 'causal' or 'auto'")
    if given.get("top_k") == -1:  # off, in vLLM
        given["top_k"] = 0
    if given.get("top_p") == 0 and decoding != "diffusion":  # the likeliest token alone
        given |= {"top_p": None, "top_k": 1}
    options, own_sampler = {**settings.causal_options, **given}, sampler_fields(body)
    ignored = []
    if decoding == "causal":  # of the sampler's fields only t_min applies, as the default temperature
        sampler = SamplerConfig()
        if options.get("temperature") is None:
            options["temperature"] = own_sampler.pop("t_min", settings.sampler.t_min)
        ignored = [name for name, value in own_sampler.items() if value != getattr(sampler, name)]
    else:
        sampler = replace(settings.sampler, **own_sampler)
    if decoding == "diffusion":
        ignored = unused_options(decoding, given)
        options |= dict.fromkeys(unused_options(decoding, options))
    if options.get("speculate") is False and options.pop("prediction", None):
        ignored.append("prediction")
    return options | {"decoding": decoding, "sampler": sampler}, ignored

"""The ablations of single products."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from octavo.bench.ablations.sizes import Sizes
from octavo.bench.measurement import Measurement, relative_error, require_correct
from octavo.bench.timing import Call, copies_past_cache, time_in_turns
from octavo.formats import BLOCK, Scheme, quantize_activation, quantize_weight
from octavo.layers.gdn import Gdn
from octavo.ops import gemm_a8w8, gemm_a8w8_bpreshuffle, shuffle_weight
from octavo.ops.backends import Backend
from octavo.ops.quant import quantize_input

# GLM-4.5-Air's, which 128 does not divide, and the next that it does.
K, WHOLE_K = 10944, 11008
UNSHUFFLED = f"K={K}, unshuffled"
ERROR_LIMIT = 0.003


def projections(layers: Sequence[Gdn], sizes: Sizes) -> Iterator[Measurement]:
    """The GDN input projections as one product and as two, each behind the small kernel that feeds it."""
    first = layers[0]
    layers = layers[: copies_past_cache(first.projections.nbytes)]

    def project(x: Tensor, layer: Gdn, packed: bool) -> list[Tensor]:
        inputs = quantize_input(x, layer.input_format, backend=layer.backend)
        return layer.projections(inputs, None if packed else layer.apart)

    for tokens in sizes.projected_tokens:
        x = torch.randn(tokens, first.config.hidden_size, dtype=first.projections.dtype, device=first.device)
        together, apart = (torch.cat(project(x, first, packed), dim=1) for packed in (True, False))
        require_correct(f"the packed product of {tokens} tokens", relative_error(together, apart), 0.01)
        arms = {"packed": True, "separate": False}
        calls = {name: [partial(project, x, layer, packed) for layer in layers] for name, packed in arms.items()}
        seconds = _time(calls, first.device)
        for name, time in seconds.items():
            relative = (seconds["separate"] / time, "separate") if name == "packed" else (None, None)
            yield Measurement("packing: the product", f"M={tokens}", name, time, tokens / time, "tok/s", *relative)


def padding(device: torch.device, backend: Backend, sizes: Sizes) -> Iterator[Measurement]:
    n = sizes.padded_rows
    copies = copies_past_cache(n * K) if device.type == "cuda" else 1
    shuffled = partial(gemm_a8w8_bpreshuffle, backend=backend)
    variants: dict[str, tuple[int, Callable[..., Tensor], Callable[[Tensor], Tensor]]] = {
        f"K={K}, shuffled and padded": (K, shuffled, partial(shuffle_weight, pad_k_to=BLOCK)),
        f"K={K}, shuffled": (K, shuffled, shuffle_weight),
        f"K={WHOLE_K}, shuffled": (WHOLE_K, shuffled, shuffle_weight),
        UNSHUFFLED: (K, partial(gemm_a8w8, backend=backend), torch.clone),
    }
    for m in sizes.padded_tokens:
        case, errors = f"M={m}, N={n}", {}
        calls: dict[str, Sequence[Call]] = {}
        for name, (k, multiply, arrange) in variants.items():
            x = quantize_activation(torch.randn(m, k, device=device), Scheme.FP8)
            w = quantize_weight(torch.randn(n, k, device=device), Scheme.FP8)
            calls[name] = own = [
                partial(multiply, x.values, arrange(w.values), x.scale, w.scale) for _ in range(copies)
            ]
            sample = slice(None, None, -(-m // 128))
            exact = x.dequantize(torch.float64)[sample] @ w.dequantize(torch.float64).T
            errors[name] = require_correct(f"{name}, {case}", relative_error(own[0]()[sample], exact), ERROR_LIMIT)
        seconds = _time(calls, device)
        for name, time in seconds.items():
            ratio, baseline = (None, None) if name == UNSHUFFLED else (seconds[UNSHUFFLED] / time, UNSHUFFLED)
            rate = 2 * m * n * variants[name][0] / time / 1e12
            yield Measurement("padding", case, name, time, rate, "TFLOP/s", ratio, baseline, errors[name])


def _time(calls: Mapping[str, Sequence[Call]], device: torch.device) -> dict[str, float]:
    """An engine may have run before. Its captures left inference tensors in torch's generator, which ours update."""
    with torch.inference_mode(), torch.cuda.device(device if device.type == "cuda" else -1):
        return time_in_turns(calls, device)

"""The gated delta rule and the GDN mixer by their definitions, in FP64."""

import torch
from torch.nn.functional import conv1d, pad, silu, softplus


def unit(x):
    return x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt()


def exact_rule(q, k, v, g, beta, state=None, *, scale=None, normalize=True):
    """One sequence: `q` is `[T, Hk, Dk]`. Returns the output and the last state."""
    q, k, v, g, beta = (x.double() for x in (q, k, v, g, beta))
    if normalize:
        q, k = unit(q), unit(k)
    q = q * (q.shape[2] ** -0.5 if scale is None else scale)
    q, k = (x.repeat_interleave(v.shape[1] // x.shape[1], 1) for x in (q, k))
    state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2]) if state is None else state.double()
    out = torch.empty_like(v)
    for t in range(len(v)):
        state = state * g[t, :, None, None].exp()
        error = v[t] - (k[t, :, :, None] * state).sum(1)
        state = state + k[t, :, :, None] * (beta[t, :, None] * error)[:, None, :]
        out[t] = (q[t, :, :, None] * state).sum(1)
    return out, state


def exact_convolution(x, weight):
    """One sequence from its start: `x` is `[T, channels]`."""
    padded = pad(x.double().T, (weight.shape[1] - 1, 0))
    return silu(conv1d(padded, weight.double()[:, None], groups=len(weight))).T


def exact_mix(qkv, b, a, weights):
    """As in transformers, the convolution's result is stored in the model's dtype."""
    keys = weights.key_heads * weights.key_dim
    q, k, v = exact_convolution(qkv, weights.conv).to(qkv.dtype).tensor_split([keys, 2 * keys], dim=1)
    q, k = (x.unflatten(1, (weights.key_heads, -1)) for x in (q, k))
    g = -weights.a_log.double().exp() * softplus(a.double() + weights.dt_bias.double())
    return exact_rule(q, k, v.unflatten(1, (weights.value_heads, -1)), g, b.double().sigmoid())

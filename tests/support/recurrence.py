"""RWKV-7 one token at a time in float64, sharing no code with the product."""

import math

import torch
import torch.nn.functional as F


def wkv(state, r, k, v, first_v, gates, vectors, epsilon=64e-5):
    """Advance `state` (heads, values, keys) over rows of shape (tokens, width). Returns the outputs and the state.

    `gates` is (tokens, 4, width); `vectors` are w0, a0, v0, k_k, k_a, r_k and the group norm's weight and bias.
    """
    state, r, k, v, first_v, gates = (x.double() for x in (state, r, k, v, first_v, gates))
    w0, a0, v0, k_k, k_a, r_k, weight, bias = (x.double().flatten() for x in vectors)
    heads = (len(r), *state.shape[:2])
    w = torch.exp(-math.exp(-0.5) * torch.sigmoid(w0 + gates[:, 0])).view(heads)
    a = torch.sigmoid(a0 + gates[:, 1])
    kappa = F.normalize((k * k_k).view(heads), dim=-1)
    k = k * (1 + (a - 1) * k_a)
    v = (v + (first_v - v) * torch.sigmoid(v0 + gates[:, 2])).view(heads)
    bonus = ((r * k * r_k).view(heads).sum(-1, keepdim=True) * v).flatten(1)
    r, k, b = r.reshape(heads), k.view(heads), kappa * a.view(heads)
    ys = []
    for t in range(len(r)):
        state = (
            state * w[t, :, None] - (state @ kappa[t, :, :, None]) * b[t, :, None] + v[t, :, :, None] * k[t, :, None]
        )
        ys.append((state @ r[t, :, :, None]).flatten())
    return (F.group_norm(torch.stack(ys), heads[1], weight, bias, eps=epsilon) + bonus) * gates[:, 3], state


def hadamard(size):
    """Sylvester's construction, for each 64 of `size` inputs."""
    matrix = torch.ones(1, 1, dtype=torch.float64)
    for _ in range(6):
        matrix = torch.kron(matrix, torch.tensor([[1.0, 1.0], [1.0, -1.0]]))
    return torch.block_diag(*[matrix / 8] * (size // 64))


def rounded(rows, mode):
    """To eight bits and back, with a scale for each row. In w8a8, it has to hold the rotated row too."""
    largest = rows.abs().amax(-1, keepdim=True)
    if mode == "w8a8":
        blocks = F.pad(rows, (0, -rows.shape[1] % 64)).unflatten(1, (-1, 64))
        largest = largest.maximum((blocks @ hadamard(64).to(rows)).abs().amax((1, 2))[:, None])
    scale = largest / (448 if mode == "fp8" else 127)
    return scale * ((rows / scale).to(torch.float8_e4m3fn).float() if mode == "fp8" else (rows / scale).round())


def logits(read, shape, tokens, stored=lambda x: x):
    """The logits after each of `tokens`, from a fresh state.

    `read(name)` gives a tensor of the .pth layout, and `stored` rounds the normalised embeddings.
    """

    def get(name):
        return read(name).double()

    def norm(x, name):
        return F.layer_norm(x, x.shape[-1:], get(f"{name}.weight"), get(f"{name}.bias"))

    def shifted(u, name):
        return u + (F.pad(u, (0, 0, 1, -1)) - u) * get(name).flatten()

    x = stored(norm(read("emb.weight")[tokens].double(), "blocks.0.ln0"))
    for layer in range(shape.layers):
        att, ffn = f"blocks.{layer}.att", f"blocks.{layer}.ffn"
        u = norm(x, f"blocks.{layer}.ln1")
        m = {c: shifted(u, f"{att}.x_{c}") for c in "rwkvag"}
        r, k, v = (m[name[0]] @ get(f"{att}.{name}.weight").T for name in ("receptance", "key", "value"))
        gates = [
            torch.tanh(m["w"] @ get(f"{att}.w1")) @ get(f"{att}.w2"),
            m["a"] @ get(f"{att}.a1") @ get(f"{att}.a2"),
            m["v"] @ get(f"{att}.v1") @ get(f"{att}.v2") if layer else torch.zeros_like(v),
            torch.sigmoid(m["g"] @ get(f"{att}.g1")) @ get(f"{att}.g2"),
        ]
        if layer == 0:
            first_v = v
        names = ("w0", "a0", "v0" if layer else "a0", "k_k", "k_a", "r_k", "ln_x.weight", "ln_x.bias")
        state = x.new_zeros(shape.heads, shape.head_size, shape.head_size)
        y, _ = wkv(state, r, k, v, first_v, torch.stack(gates, 1), [get(f"{att}.{name}") for name in names])
        x = x + y @ get(f"{att}.output.weight").T
        hidden = torch.relu(shifted(norm(x, f"blocks.{layer}.ln2"), f"{ffn}.x_k") @ get(f"{ffn}.key.weight").T) ** 2
        x = x + hidden @ get(f"{ffn}.value.weight").T
    return norm(x, "ln_out") @ get("head.weight").T

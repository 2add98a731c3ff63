"""Training: the gradients of r, w, k, a and b, from the traces of a forward and a backward `sweep`.

No chunk depends on another here. The forward trace gives Z and the state S before the chunk; the backward one gives P,
the gradient of Z, and E, the gradient of the state after the chunk. With the scaled rows of `prefill.py`:

    dR̃ = dY S + tril(dY Zᵀ) B̃ + tril(dY Vᵀ) K̃            dB̃ = Z E·e^(last g) + tril(dY Zᵀ)ᵀ R̃ + strict(P Zᵀ)ᵀ Ã
    dÃ = P S + strict(P Zᵀ) B̃ + strict(P Vᵀ) K̃           dK̃ = V E·e^(last g) + tril(dY Vᵀ)ᵀ R̃ + strict(P Vᵀ)ᵀ Ã

The right column is the left one as the backward sweep sees things, so one kernel runs twice.

A token's w scales R̃, B̃ and K̃ from that token on, Ã from the next, and all of the state after the chunk. So

    dw[t] = Σ(s ≥ t) (R̃·dR̃ − B̃·dB̃ − K̃·dK̃)[s] + Σ(s > t) (Ã·dÃ)[s] + Σ(values) E·(state after the chunk)
"""

from __future__ import annotations

import torch

from rwkv7.kernels.language import kernel, tl, triton
from rwkv7.kernels.wkv.common import HEAD_SIZE
from rwkv7.kernels.wkv.tiles import TOKENS
from rwkv7.kernels.wkv.training.recurrence import Trace
from rwkv7.kernels.wkv.training.tiles import (
    Chunks,
    RecurrenceInputs,
    from_tiles_reference,
    live_rows_reference,
    load_half,
    load_rows,
    load_unit,
    locate_rows,
    locate_tile,
    make_masks,
    orient,
    split,
    split_dot,
    to_tiles_reference,
)

_REGISTERS = 255  # all there are: unless it is told so, the assembler may give a kernel that spills only 32


@triton.jit
def _gather(left, right, mask, rows, total):
    """total + masked(left rightᵀ) rows"""
    return split_dot(split(tl.where(mask, tl.dot(left, right.T), 0.0)), rows, total)


@kernel()
def _differentiate(tokens, dy, chunks, own, other, out, share, WIDTH: tl.constexpr, BACKWARD: tl.constexpr):
    """Store the gradients of what plays r and a in the sweep that left `own`, and their share of w's."""
    index = tl.program_id(0)
    at, live = locate_rows(chunks, WIDTH)
    tile, t = locate_tile(index), tl.arange(0, TOKENS)
    v_unit, dy_unit = load_unit(own.peaks, index, WIDTH), load_unit(other.peaks, index, WIDTH)
    unit = v_unit * dy_unit
    v, dy = load_half(tokens.v + at, live, 1 / v_unit), load_half(dy + at, live, 1 / dy_unit)
    state, z, p = tl.load(own.states + tile), tl.load(own.removed + tile).T, tl.load(other.removed + tile).T
    decay, r, k, a, b = orient(tokens, at, live, BACKWARD)
    rb_mask, rk_mask, ab_mask, ak_mask = make_masks(BACKWARD)

    k = split(load_rows(k, at, live))
    dr, da = _gather(dy, v, rk_mask, k, tl.dot(dy, state)), _gather(p, v, ak_mask, k, tl.dot(p, state))
    b = split(load_rows(b, at, live))
    dr, da = _gather(dy, z, rb_mask, b, dr), _gather(p, z, ab_mask, b, da)
    tl.store((out.k if BACKWARD else out.r) + at, dr * tl.exp2(r[1]) * unit, live)
    tl.store((out.b if BACKWARD else out.a) + at, da * tl.exp2(a[1]) * unit, live)

    r, a = load_rows(r, at, live), load_rows(a, at, live)
    high, low = split(r * dr + a * da)
    from_here = (t[:, None] <= t[None, :]).to(tl.float32).to(high.dtype)
    summed = tl.dot(from_here, high, tl.dot(from_here, low))
    if BACKWARD:
        # dw's last sum is built from the very terms that it has to cancel. No registers were free to keep them.
        state = tl.load(own.states + tile)
        kept = tl.sum(state.to(tl.float32) * tl.load(other.states + tile).to(tl.float32), 0) * decay
        last = kept + tl.sum(r * tl.dot(dy, state) + a * tl.dot(p, state), 0)
        tl.store(out.w + at, (tl.load(share + tile) - summed + last) * unit, live)
    else:
        tl.store(share + tile, summed - a * da)


def gradients(
    tokens: RecurrenceInputs, dy: torch.Tensor, dv: torch.Tensor, chunks: Chunks, forward: Trace, backward: Trace
) -> RecurrenceInputs:
    """Return the gradients of all six inputs. `dv` is the backward sweep's output."""
    out = RecurrenceInputs(*(dv if name == "v" else torch.empty_like(x) for name, x in tokens._asdict().items()))
    count, heads = forward.states.shape[:2]
    share, width = torch.empty_like(forward.states, dtype=torch.float32), heads * HEAD_SIZE
    grid, swapped = (count * heads,), tokens._replace(v=dy)
    _differentiate[grid](tokens, dy, chunks, forward, backward, out, share, width, False, maxnreg=_REGISTERS)
    _differentiate[grid](swapped, tokens.v, chunks, backward, forward, out, share, width, True, maxnreg=_REGISTERS)
    return out


def gradients_reference(
    tokens: RecurrenceInputs, dy: torch.Tensor, dv: torch.Tensor, chunks: Chunks, forward: Trace, backward: Trace
) -> RecurrenceInputs:
    live = live_rows_reference(chunks)
    r, w, k, v, a, b, dy = (to_tiles_reference(x, live) for x in (*tokens, dy))
    z, p, s, e = forward.removed.mT, backward.removed.mT, forward.states, backward.states
    up_to = w.cumsum(2).exp_()
    before = up_to / w.exp()
    r, k, a, b, e = r * up_to, k / up_to, a * before, b / up_to, e * up_to[:, :, -1:]
    rb, rk, ab, ak = (dy @ z.mT).tril_(), (dy @ v.mT).tril_(), (p @ z.mT).tril_(-1), (p @ v.mT).tril_(-1)
    dr, da, db, dk = dy @ s + rb @ b + rk @ k, p @ s + ab @ b + ak @ k, z @ e, v @ e
    last = (s * e).sum(2, keepdim=True) + (b * db + k * dk).sum(2, keepdim=True)
    db += rb.mT @ r + ab.mT @ a
    dk += rk.mT @ r + ak.mT @ a
    dw = (r * dr + a * da - b * db - k * dk).flip(2).cumsum(2).flip(2) - a * da + last
    tiles = {"r": dr * up_to, "w": dw, "k": dk / up_to, "a": da * before, "b": db / up_to}
    return RecurrenceInputs(
        v=dv, **{name: from_tiles_reference(x, live, getattr(tokens, name).dtype) for name, x in tiles.items()}
    )

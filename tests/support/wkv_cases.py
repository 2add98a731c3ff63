"""The inputs that the WKV kernels are tested on, their exact results, and the limits on their errors."""

import recurrence
from rig import normal

from rwkv7.kernels.wkv.common import WkvInputs, WkvWeights

OUTPUT_LIMIT, REPEATED_DECODE_LIMIT = 0.002, 0.01
PREFILL_STATE_LIMIT, DECODE_STATE_LIMIT = 0.005, 0.01
LONG = 4096


def draw(rows, heads, repeated=False, bare=False):
    """The inputs for which the limits are stated.

    They are limits on S r itself. `bare` exposes that: no bonus, no gate, and an epsilon so large that the group norm
    is linear. A real one hides errors of scale, and turns rounding into a flipped sign where S r passes through zero.
    """
    width, drawn = 64 * heads, 1 if repeated else rows
    projected = normal(drawn, 3 * width + 32, std=0.5).expand(rows, -1).contiguous()
    gates = normal(drawn, 4, width).expand(rows, -1, -1).contiguous()
    gates[:, 0] *= 2
    zeros, ones = normal(width, std=0), normal(width, std=0) + 1
    if bare:
        gates[:, 3] = 1
        weights = WkvWeights(
            zeros - 3, zeros + 2 * repeated, zeros, normal(width), zeros, zeros, ones * 2**15, zeros, 2.0**34
        )
        return WkvInputs(projected, projected, gates), weights
    weights = WkvWeights(zeros - 3, *(normal(width, std=0.5) for _ in range(7)))
    return WkvInputs(projected, normal(*projected.shape, std=0.5), gates), weights


def exact(inputs, weights, state, rows):
    width = inputs.gates.shape[-1]
    r, k, v = inputs.projected[rows, : 3 * width].split(width, 1)
    first_v = inputs.first_projected[rows, 2 * width : 3 * width]
    return recurrence.wkv(
        state.cpu(),
        *(x.cpu() for x in (r, k, v, first_v, inputs.gates[rows])),
        [w.cpu() for w in weights[:-1]],
        weights.epsilon,
    )

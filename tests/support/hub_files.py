"""What the stand-in hub offers: published names, and a tiny checkpoint to serve under them."""

import io

import torch
from random_model import random_weights

G1 = "BlinkDL/rwkv7-g1"
OLDER, NEWER = "rwkv7-g1d-0.4b-20260210-ctx8192.pth", "rwkv7-g1a2-0.4b-20260301-ctx4096.pth"


def checkpoint(layers=1):
    buffer = io.BytesIO()
    torch.save(random_weights(layers=layers, width=64), buffer)
    return buffer.getvalue()

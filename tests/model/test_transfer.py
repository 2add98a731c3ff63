import numpy as np
import pytest
import torch

from rwkv7.model.transfer import to_device


@pytest.mark.gpu
def test_copies_that_queue_behind_other_work_arrive_as_they_were_sent():
    device, values = torch.device("cuda"), np.empty((8, 8192), np.uint8)
    square = torch.zeros(4096, 4096, device=device)
    for _ in range(20):
        square = square @ square
    sent = []
    for value in range(50):
        values.fill(value)
        sent.append(to_device(values, torch.uint8, device))
    assert [tensor.unique().tolist() for tensor in sent] == [[value] for value in range(50)]

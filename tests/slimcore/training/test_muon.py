import torch
from torch.testing import assert_close

from slimcore.training.muon import Muon

SHAPES = ((20, 8, 3, 3), (90, 12, 1, 1), (100, 70, 1, 1), (300, 40, 3, 3))


def create_optimizer(**options):
    torch.manual_seed(0)
    weights = [torch.nn.Parameter(torch.zeros(shape)) for shape in SHAPES]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    return weights, Muon(weights, lr=1, momentum=0.9, dtype=torch.float32, **options)


def test_padding_does_not_change_the_update():
    (padded_weights, padded), (weights, unpadded) = create_optimizer(pad=True), create_optimizer()
    for optimizer in (padded, unpadded) * 2:
        optimizer.step()
    assert_close(padded_weights, weights, rtol=1e-3, atol=1e-4)


def test_gradient_overflow_changes_neither_weights_nor_velocity():
    weights, optimizer = create_optimizer()
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(torch.ones(()))
    weights[0].grad[0] = torch.inf
    scaler.unscale_(optimizer)
    scaler.step(optimizer)
    assert not any(weight.any() or optimizer.state[weight]["velocity"].any() for weight in weights)

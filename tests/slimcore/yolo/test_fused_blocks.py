import torch
from torch.nn.functional import silu
from torch.testing import assert_close

from slimcore.yolo.distillation import Teacher
from slimcore.yolo.fused_blocks import clone_with_fused_norms

IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))


def test_fused_clone_shares_tensors_and_leaves_the_model_stock(build_stock_model):
    model, norms = build_stock_model("yolo11n").model.train(), []

    def apply_norm_and_silu(x, norm):
        norms.append(norm)
        return silu(norm(x))

    clone = clone_with_fused_norms(model, apply_norm_and_silu)
    expected = model(IMAGES)
    assert not norms
    assert_close(clone(IMAGES), expected)
    assert len(norms) > 70
    assert norms[0].weight is model.model[0].bn.weight
    assert norms[0].running_mean is model.model[0].bn.running_mean


def test_fused_biases_keep_the_teachers_outputs(build_stock_model):
    model, biases = build_stock_model("yolo11n").model, []

    def apply_bias_and_silu(x, bias):
        biases.append(bias)
        return silu(x + bias[:, None, None])

    teacher = Teacher(model, model, IMAGES.device, torch.float32)
    expected = teacher(IMAGES)
    teacher.fuse_biases(apply_bias_and_silu)
    assert_close(teacher(IMAGES), expected, rtol=1e-2, atol=1e-2)
    assert len(biases) > 70

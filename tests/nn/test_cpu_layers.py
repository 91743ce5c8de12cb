import pytest
import torch

from echo_lightning.nn.cpu_layers import (
    CONVOLUTION_MIN_MULTIPLICATIONS,
    CpuOptimizedDropout,
    CpuOptimizedLinear,
    SingleSampleBatchNorm,
    apply_linear_batch_norm,
)


@pytest.mark.parametrize("probability", [0.1, 0.5])
def test_dropout_zeroes_elements_independently_and_preserves_the_mean(probability):
    torch.manual_seed(0)
    output = CpuOptimizedDropout(probability)(torch.ones(50_001, 4))
    zero_fractions = (output == 0).float().mean(0).tolist()
    assert zero_fractions == pytest.approx([probability] * 4, abs=0.01)
    assert output.max().item() == pytest.approx(1 / (1 - probability))
    torch.testing.assert_close(output.T.corrcoef(), torch.eye(4), rtol=0, atol=0.02)
    assert CpuOptimizedDropout(probability).eval()(torch.ones(9)).all()


def test_dropout_applies_the_same_mask_to_the_gradient():
    torch.manual_seed(0)
    x = (1 + torch.rand(7, 9)).requires_grad_()
    output_gradient = torch.randn(9, 7)
    output = CpuOptimizedDropout(0.2)(x.T)
    (output * output_gradient).sum().backward()
    assert not output.all()
    torch.testing.assert_close(output, x.T * (output > 0) / 0.8)
    torch.testing.assert_close(x.grad.T, output_gradient * (output > 0) / 0.8)


def test_batch_norm_of_one_sample_uses_running_statistics_without_updating_them():
    batch_norm = SingleSampleBatchNorm(3)
    batch_norm(torch.randn(8, 3) * 5 + 2)
    expected_mean = batch_norm.running_mean.clone()
    x = torch.randn(1, 3)
    torch.testing.assert_close(batch_norm(x), batch_norm.eval()(x))
    assert torch.equal(batch_norm.running_mean, expected_mean)


def test_large_linear_layer_matches_torch_in_output_and_gradient():
    reference = torch.nn.Linear(384, 400)
    x = torch.randn(2, 1700, 384, requires_grad=True)
    assert x.numel() * 400 > CONVOLUTION_MIN_MULTIPLICATIONS

    def compute_gradients(output):
        return torch.autograd.grad(output.square().mean(), [x, *reference.parameters()])

    actual = CpuOptimizedLinear.from_linear(reference)(x)
    expected = reference(x)
    torch.testing.assert_close(actual, expected)
    torch.testing.assert_close(compute_gradients(actual), compute_gradients(expected))


def test_fused_linear_batch_norm_matches_the_separate_layers():
    linear = torch.nn.Linear(5, 3)
    norm = torch.nn.BatchNorm1d(3, eps=0.1)
    x = torch.randn(9, 5)
    for tensor in (norm.weight.data, norm.bias.data, norm.running_mean, norm.running_var):
        tensor.uniform_(0.5, 2)
    actual = apply_linear_batch_norm(x, linear.weight, linear.bias, norm.eval())
    torch.testing.assert_close(actual, norm(linear(x)))

"""The ops have no gradients, and write in place. Autograd must know of both."""

import pytest
import torch

import wootz
from examples import EXAMPLES, after, written_by
from wootz.check.tensors import assert_same_bits, randn

every_example = pytest.mark.parametrize("name", EXAMPLES)


@every_example
def test_the_version_of_what_is_written_rises(name):
    call, tensors = EXAMPLES[name]()
    written, before = written_by(call, tensors), {key: tensor._version for key, tensor in tensors.items()}
    call(**tensors)
    assert {key for key, tensor in tensors.items() if tensor._version > before[key]} >= set(written)


@every_example
def test_results_are_the_same_with_gradients_on_and_backward_is_refused(device, name):
    call, tensors = EXAMPLES[name]()
    expected, floats = after(call, tensors), [key for key, own in tensors.items() if own.is_floating_point()]
    outputs = [key for key in written_by(call, tensors) if key in floats]
    call(**(tracked := tensors | {key: tensors[key].clone().requires_grad_().clone() for key in floats}))
    for key, tensor in tracked.items():
        assert_same_bits(tensor.detach(), expected[key])
    for key in outputs:
        with pytest.raises(RuntimeError, match=r"wootz\.\w+ has no gradient"):
            tracked[key].float().sum().backward(retain_graph=True)


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("trained", ["x", "w"])
def test_a_gradient_is_never_left_out(compiled, trained):
    def loss(x, w):
        return (x + wootz.linear(x, w) + w[0]).sum()

    torch.compiler.reset()
    tensors = {"x": randn(2, 8), "w": randn(8, 8)}
    tensors[trained].requires_grad_()
    total = (torch.compile(loss, fullgraph=True, backend="aot_eager") if compiled else loss)(**tensors)
    with pytest.raises(RuntimeError, match=r"wootz\.linear has no gradient"):
        total.backward()


def test_detached_inputs_leave_the_rest_trainable():
    x, scale = randn(2, 8), torch.ones((), requires_grad=True)
    (scale * wootz.rms_norm((scale * x).detach(), None, 1e-6).float()).sum().backward()
    assert scale.grad == wootz.rms_norm(x, None, 1e-6).float().sum()


def test_overwriting_what_a_backward_pass_needs_is_noticed():
    residual, weight = randn(2, 8), randn(8).requires_grad_()
    loss = (residual * weight).sum()
    wootz.rms_norm(randn(2, 8), None, 1e-6, residual=residual)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_inference_mode():
    with torch.inference_mode():
        assert wootz.rms_norm(x := torch.full((1, 4), 3.0), None, 0, out=x).eq(1).all()

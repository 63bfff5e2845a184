import copy

import numpy as np
import pytest
import torch
from dm_env import specs
from torch import nn

from greenroom.core.specs import CategoricalArray, FrameStack
from greenroom.learning.optimizers import ClippedOptimizer
from greenroom.networks import matmul
from greenroom.networks.ensembles import EnsembleLinear
from greenroom.networks.heads import QHead
from greenroom.networks.inputs import Inputs
from greenroom.networks.noisy import NoisyLinear, set_noise


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("outputs", [1, 5])
def test_dueling_centres_the_advantages_of_each_atom(outputs):
    head = QHead(4, (8,), actions=3, outputs=outputs, dueling=True, noise_sigma=None)
    features = torch.randn(2, 4)
    for_actions, for_value = head.hidden[0](features).relu().split(8, 1)
    advantage = head.actions(for_actions).view(2, 3, outputs)
    expected = head.value(for_value)[:, None] + advantage - advantage.mean(1, keepdim=True)
    torch.testing.assert_close(head(features), expected.squeeze(2))


def test_noise_is_the_outer_product_on_the_weights():
    layer, inputs = NoisyLinear(4, 3, sigma=0.5), torch.randn(2, 4)
    set_noise([layer], np.random.default_rng(0))
    normal = torch.from_numpy(np.random.default_rng(0).standard_normal(7, np.float32))
    noise_in, noise_out = (normal.sign() * normal.abs().sqrt()).split([4, 3])
    weight, bias = layer.weight + 0.25 * noise_out.outer(noise_in), layer.bias + 0.25 * noise_out
    torch.testing.assert_close(layer(inputs), inputs @ weight.T + bias)
    set_noise([layer], None)
    torch.testing.assert_close(layer(inputs), inputs @ layer.weight.T + layer.bias)


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("shape", "to_channels_first"),
    [
        ((3, 9, 12), lambda x: x),
        ((9, 12, 3), lambda x: x.permute(0, 3, 1, 2)),
        ((16, 20), lambda x: x[:, None]),
        ((2, 9, 12, 3), lambda x: x.permute(0, 1, 4, 2, 3).flatten(1, 2)),
    ],
)
def test_images_arrive_channels_first_in_the_unit_range(shape, to_channels_first, channels_last):
    inputs = Inputs(specs.BoundedArray(shape, np.uint8, 0, 255), center_images=False)
    if channels_last:
        inputs.use_channels_last()
    pixels = torch.randint(256, (2, *shape), dtype=torch.uint8)
    torch.testing.assert_close(inputs(pixels), to_channels_first(pixels) / 255)


def test_small_byte_grids_are_codes_not_pixels():
    codes = torch.randint(10, (2, 7, 7, 3), dtype=torch.uint8)
    assert torch.equal(
        Inputs(specs.BoundedArray((7, 7, 3), np.uint8, 0, 255), center_images=False)(codes), codes.float()
    )


def test_categories_are_one_hot_from_their_own_start():
    inputs = Inputs(CategoricalArray((2,), np.int64, [-1, 5], [1, 6]), center_images=False)
    assert inputs(torch.tensor([[-1, 6], [1, 5]])).tolist() == [[1, 0, 0, 0, 1], [0, 0, 1, 1, 0]]


def test_centring_is_measured_once_and_saved_with_the_weights():
    spec = FrameStack((2, 8, 8), np.uint8, 0, 255)
    inputs, other = Inputs(spec, center_images=True), Inputs(spec, center_images=True)
    inputs.fit(torch.tensor([80, 120], dtype=torch.uint8).view(1, 2, 1, 1).expand(3, 2, 8, 8))
    other.load_state_dict(inputs.state_dict())
    other.fit(torch.zeros(3, 2, 8, 8, dtype=torch.uint8))
    torch.testing.assert_close(other(torch.full((1, 2, 8, 8), 164, dtype=torch.uint8)), torch.ones(1, 2, 8, 8))


def make_step(network, fused, max_norm=0.5):
    options = {"learning_rate": 0.01, "adam_epsilon": 1e-3, "max_norm": max_norm, "factory": None}
    return ClippedOptimizer(network.parameters(), fused=fused, **options)


def backward(network, seed):
    network.zero_grad()
    generator = torch.Generator().manual_seed(seed)
    (network(torch.randn(4, 2, 5, 5, generator=generator)) * 10.0 ** (seed % 3 - 2)).square().sum().backward()


@pytest.mark.parametrize("fused", [True, False])
def test_a_step_equals_torch_clipping_and_adam_even_across_a_change_of_optimiser(fused):
    plain = nn.Sequential(nn.Conv2d(2, 3, 3), nn.Flatten(), nn.Linear(27, 2))
    ours = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    adam, step, norms = torch.optim.Adam(plain.parameters(), 0.01, eps=1e-3), make_step(ours, fused), []
    for seed in range(12):
        if seed == 6:
            state, step = step.state_dict(), make_step(ours, not fused)
            step.load_state_dict(state)
        backward(plain, seed)
        norms.append(nn.utils.clip_grad_norm_(plain.parameters(), 0.5))
        adam.step()
        backward(ours, seed)
        torch.testing.assert_close(step.step(), norms[-1], rtol=1e-3, atol=1e-6)
    assert min(norms) < 0.5 < max(norms)
    torch.testing.assert_close(ours.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def test_idle_moments_reach_zero_without_becoming_denormal():
    layer = nn.Linear(1, 1, bias=False)
    step = make_step(layer, fused=True, max_norm=None)
    for count in range(1_000):
        layer.weight.grad = torch.tensor([[float(count == 0)]])
        step.step()
        moment = step.state_dict()["state"][0]["exp_avg"].item()
        assert moment == 0 or moment >= torch.finfo(torch.float32).tiny
    assert moment == 0


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("layer", [matmul.linear, matmul.rectified_linear])
def test_a_dense_layer_on_onednn_has_pytorchs_outputs_and_gradients(layer, monkeypatch):
    monkeypatch.setattr(matmul, "_LEAST_PRODUCTS", 0)
    given = [torch.randn(shape, requires_grad=True) for shape in ((70, 130), (150, 130), (150,))]
    results, slope = [], torch.randn(70, 150)
    for onednn in (False, True):
        monkeypatch.setattr(matmul, "prefers_onednn", lambda onednn=onednn: onednn)
        output = layer(*given)
        assert ("OneDNN" in output.grad_fn.name()) == onednn
        with torch.no_grad():
            plain = layer(*given)
        gradients = torch.autograd.grad(output, given, slope, create_graph=True)
        (of_penalty,) = torch.autograd.grad(gradients[0].square().mean(), given[1])  # as in a gradient penalty
        results.append([output, plain, *gradients, of_penalty])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
def test_an_ensemble_of_one_on_onednn_has_the_batched_products_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr(matmul, "_LEAST_PRODUCTS", 0)
    layer, inputs = EnsembleLinear(1, 13, 15), torch.randn(1, 7, 13, requires_grad=True)
    results, slope = [], torch.randn(1, 7, 15)
    for onednn in (False, True):
        monkeypatch.setattr(matmul, "prefers_onednn", lambda onednn=onednn: onednn)
        output = layer(inputs)
        assert ("Baddbmm" in output.grad_fn.name()) != onednn
        output.relu_()  # as the ensembles do
        results.append([output, *torch.autograd.grad(output, [inputs, *layer.parameters()], slope)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4)


def test_bytes_encoded_in_bfloat16_equal_a_cast_of_the_float32_image():
    inputs = Inputs(specs.BoundedArray((16, 16, 1), np.uint8, 0, 255), center_images=False)
    image = torch.arange(256, dtype=torch.uint8).view(1, 16, 16, 1)
    cast = inputs(image).bfloat16()
    inputs.use_bfloat16()
    torch.testing.assert_close(inputs(image), cast, rtol=0, atol=0)


def test_a_schedule_that_returns_to_the_full_rate_restores_it():
    layer = nn.Linear(1, 1, bias=False)
    nn.init.zeros_(layer.weight)
    options = {"learning_rate": 1, "adam_epsilon": 1e-8, "max_norm": None, "fused": True}
    optimizer = ClippedOptimizer(layer.parameters(), factory=torch.optim.SGD, **options)
    for factor in (0.5, 1, 1):
        layer.weight.grad = torch.ones(1, 1)
        optimizer.step(factor)
    assert layer.weight.item() == -2.5

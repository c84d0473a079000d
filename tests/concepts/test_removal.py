import numpy as np
import pytest
import torch
from torch import nn

from tests.concepts.networks import create_problem, create_split_model
from xai_cli.concepts.nmfx import Nmfx
from xai_cli.concepts.pixel_edits import find_fixed_pattern, iter_pixel_edits
from xai_cli.concepts.removal import ConceptChanges, Eraser, estimate_directions
from xai_cli.concepts.removal_evaluation import choose_presence_threshold


def test_a_folded_layer_equals_erasing_first_and_ignores_the_directions():
    generator = torch.Generator().manual_seed(0)
    features = torch.randn(50, 10, generator=generator) * torch.arange(1, 11) + 3
    changes = torch.randn(3, 10, generator=generator)
    noise = 1e-2 * torch.randn(1, 10, generator=generator)
    eraser = Eraser.fit(features, [ConceptChanges(changes[:2], torch.cat([changes[2:], noise]))])
    layer = nn.Linear(10, 3).requires_grad_(False)
    weight, bias = eraser.fold_into_linear(layer.weight, layer.bias)
    torch.testing.assert_close(features @ weight.T + bias, layer(eraser.transform(features)), atol=1e-4, rtol=0)
    torch.testing.assert_close(eraser.transform(features).mean(0), features.mean(0))
    assert len(eraser.directions) == 3 and (changes[:2] @ weight.T).abs().max() < 1e-5
    assert (changes[2] @ weight.T).norm() < noise.norm() ** 2  # the noise tilts this direction in second order


def test_a_fixed_pattern_is_found_and_a_shared_background_is_not():
    images, others = torch.rand(2, 20, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    images[:18, :, 0] = 1
    images[..., 7, :] = others[..., 7, :] = 0
    pattern, mask = find_fixed_pattern(images, others)
    assert mask.any(1).tolist() == [True] + [False] * 7 and (pattern[:, 0] == 1).all()


def test_pixel_edits_recover_a_tint_that_is_confounded_with_a_local_sign():
    x = torch.rand(60, 1, 8, 8, generator=torch.Generator().manual_seed(0)).repeat(1, 3, 1, 1) / 4 + 0.1
    x[::2, 2] += 1  # the tint
    for index in range(0, 60, 2):
        x[index, 0, index % 8, index // 8] += 0.5  # the sign, which is on the same images
    model = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten())
    indices = np.arange(60)
    problem = create_problem(np.eye(2)[indices % 2])
    concepts = Nmfx.fit(create_split_model(model, x, "0"), problem, indices, 2)
    changes = estimate_directions(concepts, int(concepts.directions[:, 2].argmax()), problem, "output")
    assert nn.functional.normalize(changes.exact)[:, 2].tolist() == pytest.approx([1], abs=1e-3)


def test_a_tint_is_erased_completely_where_it_also_makes_a_fixed_pattern():
    x = torch.rand(60, 1, 16, 16, generator=torch.Generator().manual_seed(0)).repeat(1, 3, 1, 1)
    x[..., :12, :] = 0  # the background
    x[::2, 2] += 1
    model = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(4), nn.Flatten())
    indices = np.arange(60)
    problem = create_problem(np.eye(2)[indices % 2])
    concepts = Nmfx.fit(create_split_model(model, x, "0"), problem, indices, 2)
    changes = estimate_directions(concepts, int(concepts.directions[:, 2].argmax()), problem, "output")
    eraser = Eraser.fit(model(x), [changes])
    for row_count in (12, 16):
        tinted = x[1:2].clone()
        tinted[:, 2, :row_count] += 1
        before, after = ((f(model(tinted)) - f(model(x[1:2]))).norm() for f in (torch.clone, eraser.transform))
        assert after < 0.15 * before


def test_a_border_is_completed_and_pasted_into_every_image_that_lacks_it():
    images = torch.rand(30, 3, 56, 56, generator=torch.Generator().manual_seed(0)) / 2
    images[:15:2, :, 0, :8] = 1  # the border is hard to see in these
    has_border = torch.arange(30) >= 15
    has_border[[13, 16]] = torch.tensor([True, False])  # the concept's order is wrong for two images
    expected = images.index_fill(2, torch.tensor([0]), 1)
    expected[:, :, 1] = 0.5 + expected[:, :, 1] / 2  # the border covers half of this row
    images[has_border] = expected[has_border]
    edit = next(iter_pixel_edits(images, torch.ones(30, 2, 2), 15))
    assert edit.sign == 1 and edit.recipients.tolist() == np.flatnonzero(~has_border).tolist()
    errors = (edit.apply(images[edit.recipients]) - expected[~has_border]).abs().mean((0, 1, 3))
    assert errors[0] == 0 and errors[1] < 0.08 and not errors[2:].any()  # without the blend, errors[1] is 0.37
    assert edit.inverse.apply(images[edit.inverse.recipients])[:, :, 0].mean() < 0.5


def test_a_moving_marker_is_pasted_without_its_background():
    images = torch.linspace(0, 1, 12)[:, None, None, None].repeat(1, 1, 56, 56)
    maps = torch.zeros(12, 7, 7)
    for index in range(6, 12):
        cell = index - 6
        images[index, 0, 8 * cell + 3, 8 * cell + 4] += 5
        maps[index, cell, cell] = 1
    *_, edit = iter_pixel_edits(images, maps, 6)
    added = (edit.apply(images[:4]) - images[:4]).flatten(1).sort().values
    assert added[:, -1].min() > 4.5 and added[:, :-1].abs().max() < 0.3


def test_the_presence_threshold_separates_two_modes():
    assert choose_presence_threshold(np.array([0, 0.1, 0, 0.2, 0.1, 3, 2.8])) == pytest.approx(1.5)

import torch

from deburr.edit.directions import find_directions


def residuals():
    """Layer 1 separates the sets along axis 0, where the target also varies along axis 1."""
    torch.manual_seed(0)
    target, neutral = 0.1 * torch.randn(2, 300, 2, 32)
    target[:, 1, 0] += 3
    target[:, 1, 1] += torch.randn(300)
    return target, neutral


def test_finds_planted_directions():
    found = find_directions(*residuals(), rank=2)
    assert found.best_layer == 1
    torch.testing.assert_close(found.basis[1].abs(), torch.eye(32)[:2], atol=0.05, rtol=0)
    between = found.at(0.5)
    torch.testing.assert_close(between @ between.T, torch.eye(2), atol=1e-5, rtol=0)
    assert all(between[0] @ found.basis[layer, 0] > 0.5 for layer in (0, 1))


def test_orthogonalising_and_winsorising():
    target, neutral = residuals()
    neutral[..., :2] += 1
    assert abs(find_directions(target, neutral, orthogonalize=True).basis[1, 0] @ neutral[:, 1].mean(0)) < 1e-4
    target[0, 1, 9] = 1e5  # one massive activation
    assert find_directions(target, neutral).basis[1, 0, 9] > 0.9
    assert find_directions(target, neutral, winsorize=0.95).basis[1, 0, 9] < 0.1


def test_identical_sets_give_no_direction():
    same = torch.ones(1, 2, 8)
    assert not find_directions(same, same, rank=2).basis.any()

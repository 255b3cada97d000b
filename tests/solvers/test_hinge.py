"""The differentiable term, against scikit-learn, finite differences and cvxpylayers."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from sklearn.svm import OneClassSVM

from uad_lightning.solvers import ocsvm_hinge


def normal(*shape, seed=0):
    return torch.randn(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def gradient(latents, nu, **settings):
    """Of a sum of the losses with unequal weights."""
    latents = latents.clone().requires_grad_()
    loss = ocsvm_hinge(latents, nu, **settings).loss
    return torch.autograd.grad(loss, latents, normal(*loss.shape, seed=9).to(loss))[0]


@pytest.mark.parametrize("standardize", [True, False])
def test_values_and_diagnostics_agree_with_scikit_learn(standardize):
    latents = normal(4, 61, 5) * torch.tensor([3, 1, 1, 0.3, 0.1]) + normal(5, seed=1)
    result = ocsvm_hinge(latents.float(), 0.11, standardize=standardize)
    if standardize:
        latents = (latents - latents[:, :30].mean(1, keepdim=True)) / latents[:, :30].std(1, correction=0, keepdim=True)
    peers = [OneClassSVM(nu=0.11, tol=1e-9).fit(group[:30]) for group in latents]
    margins = np.array([-peer.decision_function(group[30:]) / 3.3 for peer, group in zip(peers, latents, strict=True)])
    assert result.loss.numpy() == pytest.approx(margins.clip(0), abs=1e-6)
    assert {name: value.item() for name, value in result.diagnostics.items()} == pytest.approx(
        {
            "support_share": np.mean([len(peer.support_) / 30 for peer in peers]),
            "outside_share": (margins > 0).mean(),
            "rho": np.mean([peer.offset_ / 3.3 for peer in peers]),
        }
    )


@pytest.mark.parametrize(
    ("n", "d", "nu"),
    [(24, 3, 0.03), (25, 3, 0.45), (40, 8, 0.12), (16, 2, 0.75), (12, 2, 1.0), (4, 2, 0.3)],
    ids=["nu n below one", "some at the bound", "most free", "few or none free", "nu of one", "two points"],
)
def test_gradient_agrees_with_finite_differences(n, d, nu):
    latents = (normal(4, n, d) * 0.2 + 3).requires_grad_()

    def loss(z):
        return ocsvm_hinge(z, nu, expander=0.5).loss

    analytic = 2 * gradient(latents.detach(), nu, expander=0.5)  # at β₁ = ½ each half gets half its gradient
    upstream = normal(4, n - n // 2, seed=9)
    assert analytic.abs().max() > 0.01
    for seed in range(10):
        step = normal(4, n, d, seed=seed + 20) * 1e-6
        change = ((loss(latents + step) - loss(latents - step)) * upstream).sum(1).detach() / 2
        torch.testing.assert_close((analytic * step).sum((1, 2)), change, rtol=1e-5, atol=1e-11)


def test_gradcheck_passes_for_each_term():
    first, second = normal(1, 8, 2).requires_grad_(), (normal(1, 8, 2, seed=1) * 2).requires_grad_()
    assert torch.autograd.gradcheck(lambda z: ocsvm_hinge(torch.cat([z, second], 1), 0.3, 1.0).loss, first)
    assert torch.autograd.gradcheck(lambda z: ocsvm_hinge(torch.cat([first, z], 1), 0.3, 0.0).loss, second)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("expander", [1.0, 0.3])
def test_gradient_agrees_with_cvxpylayers(standardize, expander):
    import cvxpy as cp
    from cvxpylayers.torch import CvxpyLayer

    h, nu = 12, 0.45
    variable, root = cp.Variable(h), cp.Parameter((h, h))
    constraints = [variable >= 0, variable <= 1 / (nu * h), cp.sum(variable) == 1]
    layer = CvxpyLayer(cp.Problem(cp.Minimize(cp.sum_squares(root @ variable)), constraints), [root], [variable])

    def hinge(first, second):
        if standardize:
            mean, deviation = first.mean(0), first.std(0, correction=0)
            first, second = (first - mean) / deviation, (second - mean) / deviation
        gamma = 1 / (first.shape[1] * first.detach().var(correction=0))
        kernel = torch.exp(-gamma * (torch.cat([first, second])[:, None] - first).square().sum(-1))
        (alpha,) = layer(torch.linalg.cholesky(kernel[:h]).T, solver_args={"eps": 1e-11, "mode": "dense"})
        sums = kernel @ alpha
        return torch.relu(sums[:h][(alpha > 1e-6) & (alpha < 1 / (nu * h) - 1e-6)].mean() - sums[h:])

    latents = (normal(1, 2 * h, 4) * torch.tensor([2, 1, 1, 0.5])).requires_grad_()
    first, second = latents[0].split(h)
    loss = expander * hinge(first, second.detach()) + (1 - expander) * hinge(first.detach(), second)
    (expected,) = torch.autograd.grad(loss, latents, normal(1, h, seed=9)[0])
    for dtype in (torch.float64, torch.float32):
        found = gradient(latents.detach().to(dtype), nu, expander=expander, standardize=standardize)
        torch.testing.assert_close(found.double(), expected, rtol=0, atol=1e-5)


def test_each_term_reaches_only_its_own_half():
    latents = normal(3, 21, 4)
    expander, compactor, both = (gradient(latents, 0.2, expander=beta) for beta in (1.0, 0.0, 0.25))
    assert expander[:, :10].any() and not expander[:, 10:].any()
    assert compactor[:, 10:].any() and not compactor[:, :10].any()
    torch.testing.assert_close(both, 0.25 * expander + 0.75 * compactor)
    assert torch.equal(ocsvm_hinge(latents, 0.2, 0.0).loss, ocsvm_hinge(latents, 0.2, 1.0).loss)


def test_on_one_encoders_weights_the_expander_stretches_the_latents_and_the_compactor_undoes_it():
    latents, scales = normal(400, 60, 4), torch.ones(4, dtype=torch.float64, requires_grad=True)
    expander, compactor = (
        torch.autograd.grad(ocsvm_hinge(latents * scales, 0.03, beta).mean, scales)[0] for beta in (1.0, 0.0)
    )
    assert (expander < -1e-3).all()
    torch.testing.assert_close(compactor, -expander, rtol=1e-6, atol=0)


def test_shrinking_the_latents_gains_nothing():
    latents = normal(3, 20, 3)
    shrunk = latents * torch.tensor([0.01, 1, 50]) + 7
    torch.testing.assert_close(ocsvm_hinge(shrunk, 0.2).loss, ocsvm_hinge(latents, 0.2).loss)


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("nu", [0.01, 0.2, 0.5, 1.0])
@pytest.mark.parametrize(
    "latents",
    [
        normal(8, 2, 3),
        torch.ones(2, 20, 3),
        torch.cat([torch.zeros(2, 10, 3), normal(2, 10, 3)], 1),
        normal(8, 20, 3) * torch.tensor([1, 0, 1]),
        normal(8, 10, 3).repeat_interleave(4, 1),
        normal(8, 10, 3).repeat_interleave(4, 1) + normal(8, 40, 3, seed=1) * 1e-6,
        normal(8, 120, 1),
        normal(8, 20, 3) * 1e-7 + 1,
        normal(8, 20, 3) * 1e-42,
    ],
    ids=["n 2", "constant", "constant half", "dead axis", "twins", "near twins", "singular", "rounding", "denormal"],
)
def test_degenerate_groups_stay_finite(latents, nu, standardize):
    assert ocsvm_hinge(latents.float(), nu, standardize=standardize).loss.isfinite().all()
    assert gradient(latents.float(), nu, expander=0.5, standardize=standardize).abs().max() < 1e4


@given(
    arrays(
        np.float32, array_shapes(min_dims=3, max_dims=3, min_side=2, max_side=14), elements=st.floats(-9, 9, width=32)
    ),
    st.floats(1e-3, 1),
    st.booleans(),
)
def test_losses_are_bounded_and_a_shift_has_no_gradient(latents, nu, standardize):
    latents = torch.from_numpy(latents)
    loss = ocsvm_hinge(latents, nu, standardize=standardize).loss
    assert ((loss >= 0) & (loss <= 1)).all()
    found = gradient(latents, nu, expander=0.5, standardize=standardize)
    assert found.sum(1).abs().max() <= 1e-5 * (1 + found.abs().max())


@pytest.mark.parametrize("standardize", [True, False])
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
@pytest.mark.parametrize("position", [0, 19])
@pytest.mark.filterwarnings("error")
def test_a_group_that_is_not_finite_gives_nan(position, value, standardize):
    latents = normal(2, 20, 3)
    latents[0, position, 1] = value
    loss, found = ocsvm_hinge(latents, 0.2, 1, standardize).loss, gradient(latents, 0.2, standardize=standardize)
    assert loss[0].isnan().all() and found[0].isnan().all()
    assert torch.equal(loss[1:], ocsvm_hinge(latents[1:], 0.2, 1, standardize).loss) and found[1].isfinite().all()


def test_autograd_modes():
    latents = normal(20, 3, 4).bfloat16().transpose(0, 1).requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        result = ocsvm_hinge(latents, 0.2)
    with torch.inference_mode():
        assert torch.equal(result.loss, ocsvm_hinge(latents.float(), 0.2).loss)
    assert result.loss.dtype == torch.float32
    assert not any(value.requires_grad or value.ndim for value in result.diagnostics.values())
    once, twice = (torch.autograd.grad(result.loss.sum(), latents, retain_graph=True)[0] for _ in range(2))
    assert once.any() and torch.equal(once, twice)


def test_the_latents_are_left_unchanged():
    latents = normal(2, 20, 3)
    ocsvm_hinge(latents, 0.2)
    assert torch.equal(latents, normal(2, 20, 3))


@pytest.mark.cuda
def test_a_gpu_gives_the_same_results():
    latents = normal(3, 20, 4).float()
    torch.testing.assert_close(ocsvm_hinge(latents.cuda(), 0.2).loss, ocsvm_hinge(latents, 0.2).loss.cuda())
    torch.testing.assert_close(gradient(latents.cuda(), 0.2), gradient(latents, 0.2).cuda())


@pytest.mark.parametrize(
    ("shape", "nu", "expander", "message"),
    [((8, 2), 0.1, 1, "shape"), ((2, 1, 2), 0.1, 1, "shape"), ((2, 8, 2), 0, 1, "nu"), ((2, 8, 2), 0.1, 2, "expander")],
)
def test_bad_arguments_are_refused(shape, nu, expander, message):
    with pytest.raises(ValueError, match=message):
        ocsvm_hinge(normal(*shape), nu, expander)

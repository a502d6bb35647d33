"""OMNet and its losses give what the straightforward form gives, and its metrics what SciPy gives."""

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation
from support.registration import pairs_of, twin_networks
from torch import nn

from dstrain import geometry
from dstrain.data.clouds.sources import SyntheticShapes
from dstrain.errors import UserError
from dstrain.models.omnet import OmNet
from dstrain.models.point_layers import JoinedLayer, PooledLayer, max_over_points
from dstrain.tasks.registration.losses import loss_terms, overlap_labels
from dstrain.tasks.registration.metrics import derived_metrics, error_sums
from dstrain.tasks.registration.task import Registration


def batch(count=8, seed=0):
    return pairs_of(SyntheticShapes(points=40, protocol="rpmnet", seed=seed), count)


def random_poses(count, seed):
    random = np.random.default_rng(seed)
    turns = Rotation.from_quat(random.normal(size=(count, 4)))
    return turns, torch.tensor(np.hstack([turns.as_quat(scalar_first=True), random.normal(size=(count, 3))]))


def test_the_published_network_has_the_published_parameters():
    with torch.device("meta"):
        model = OmNet()
    one = model.iterations[0]
    parts = [(one.encoder, one.pool), (one.join, one.fusion), (one.decoder, one.overlap), (one.regressor,), (model,)]
    counts = [sum(p.numel() for p in nn.ModuleList(part).parameters()) for part in parts]
    assert counts == [151_680, 3_743_232, 462_338, 9_057_287, 53_658_148]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("training", [True, False])
def test_outputs_gradients_and_statistics_match_the_straightforward_form(device, training):
    model, plain = (network.double().to(device) for network in twin_networks(scrambled_norms=True))
    source, reference, truth = (part.double().to(device) for part in batch(seed=2))
    estimates = model.train(training)(source, reference)
    terms = loss_terms(estimates, source, reference, truth, 0.1)
    loss = (terms["mask_loss"] + terms["rotation_loss"] + 4 * terms["translation_loss"]) / len(truth)
    plain_loss, plain_pose = plain.train(training)(source, reference, truth)
    (loss + plain_loss).backward()
    assert not training or 0.1 < estimates[-1].masks[0].float().mean() < 0.9
    torch.testing.assert_close((loss, estimates[-1].pose), (plain_loss, plain_pose))
    own = model.state_dict(keep_vars=True)
    for name, expected in plain.named_as_dstrain().items():
        torch.testing.assert_close(own[name], expected.view_as(own[name]))
        if expected.requires_grad:
            torch.testing.assert_close(own[name].grad, expected.grad.view_as(own[name]), rtol=1e-6, atol=1e-6)


def test_a_cloud_that_is_masked_entirely_pools_to_zero():
    torch.manual_seed(0)
    x, mask = torch.rand(3, 9, 4, requires_grad=True), torch.tensor([[True] * 9, [False] * 9, [True, False, True] * 3])
    layer = PooledLayer(4, 16)
    wide = nn.functional.batch_norm(nn.Linear.forward(layer, x).mT, None, None, training=True).relu().mT
    for found, features in [(layer(x, mask), wide), (max_over_points(x, mask), x)]:
        torch.testing.assert_close(found, (features * mask[..., None]).amax(dim=1))
        assert not found[1].any()
        assert torch.autograd.grad(found.sum(), x)[0].isfinite().all()


def test_clouds_of_different_sizes_are_registered_whatever_the_order_of_their_points():
    model = twin_networks()[0].double().eval()
    source, reference, _ = (part.double() for part in batch(2))
    torch.testing.assert_close(
        model(source[:, :25], reference)[-1].pose, model(source[:, :25].flip(1), reference.flip(1))[-1].pose
    )


def test_geometry_and_losses_stay_fp32_under_autocast():
    task, (source, reference, truth) = Registration(twin_networks()[0]), batch()
    with torch.autocast("cpu", torch.bfloat16):
        estimates = task.model(source, reference)
        terms, moved = loss_terms(estimates, source, reference, truth, 0.1), geometry.move(truth, source)
        assert JoinedLayer(9, 8)(source, truth[:, :6]).dtype == estimates[0].logits[0].dtype == torch.bfloat16
    assert estimates[-1].pose.dtype == torch.float32
    assert torch.equal(moved, geometry.move(truth, source))
    torch.testing.assert_close(terms, loss_terms(estimates, source, reference, truth, 0.1), rtol=0, atol=0)
    sum(terms.values()).backward()
    assert all(parameter.grad.isfinite().all() for parameter in task.parameters())


def test_a_masked_point_is_no_neighbour_and_has_none():
    near = torch.tensor([[[1.0, 0, 0], [0, 1, 0], [0, 0, 1], [0, 0, 0]]])
    masks = torch.tensor([[True, False, True, True]]), torch.tensor([[True, True, False]])
    assert [labels.tolist() for labels in overlap_labels(near, (None, None))] == [[[1, 1, 1, 0]], [[1, 1, 1]]]
    assert [labels.tolist() for labels in overlap_labels(near, masks)] == [[[1, 0, 0, 0]], [[1, 0, 0]]]


def test_the_loss_is_the_plain_one_for_either_sign_of_the_quaternion():
    (model, plain), (source, reference, truth) = twin_networks(), batch()
    task, expected = Registration(model).eval(), plain.eval()(source, reference, truth)[0]
    for sign in (1, -1):
        given = torch.cat([sign * truth[:, :4], truth[:, 4:]], dim=1)
        torch.testing.assert_close(task.loss([source, reference, given], None).total / len(truth), expected)


@pytest.mark.parametrize(("protocol", "order"), [("prnet", "zyx"), ("rpmnet", "xyz")])
def test_metrics_match_scipy(protocol, order):
    (found_turns, found), (true_turns, truth) = random_poses(50, 0), random_poses(50, 1)
    angles = found_turns.as_euler(order, degrees=True) - true_turns.as_euler(order, degrees=True)
    shifts = (found - truth)[:, 4:].numpy()
    expected = {"Err_R": np.degrees((true_turns.inv() * found_turns).magnitude()).mean()}
    expected["Err_t"] = np.linalg.norm(true_turns.inv().apply(shifts), axis=1).mean()
    expected["score"] = 0.01 * expected["Err_R"] + expected["Err_t"]
    for name, misses in {"R": angles, "t": shifts}.items():
        square = (misses**2).mean()
        expected |= {f"{name}_MSE": square, f"{name}_RMSE": square**0.5, f"{name}_MAE": abs(misses).mean()}
    means = {name: float(total) / 50 for name, total in error_sums(found, truth, protocol).items()}
    assert means | derived_metrics(means) == pytest.approx(expected | {"count": 1})


def test_other_data_is_refused_with_what_it_holds():
    with pytest.raises(UserError, match=r"needs samples of \(source, reference, pose\).*\(3, 8, 8\)"):
        Registration(twin_networks()[0]).loss([torch.zeros(2, 3, 8, 8), torch.zeros(2)], None)

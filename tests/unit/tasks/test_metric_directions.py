"""Whether a higher or a lower value of each metric is better."""

import pytest

from dstrain.tasks.directions import is_higher_better
from dstrain.tasks.inpainting.completion import Completion
from dstrain.tasks.registration.task import Registration
from dstrain.tasks.self_supervised.npid import Npid
from dstrain.tasks.supernet.task import BigNas


@pytest.mark.parametrize(
    ("task", "higher", "lower"),
    [
        (BigNas, "top1 top5 largest_top1 smallest_top5", "loss largest_loss"),
        (Npid, "knn_top1 knn_top5", ""),
        (
            Completion,
            "psnr ssim hole_psnr flat_hole_psnr psnr_0_20 ssim_20_40 accuracy diversity lpips_diversity",
            "loss mae mae_40_60 fid lpips",
        ),
        (Registration, "", "score loss mask_loss R_MSE R_RMSE R_MAE t_MSE t_RMSE t_MAE Err_R Err_t"),
    ],
)
def test_each_metric_has_its_direction(task, higher, lower):
    directions = dict.fromkeys(higher.split(), True) | dict.fromkeys(lower.split(), False)
    assert {name: object.__new__(task).higher_is_better(name) for name in directions} == directions


@pytest.mark.parametrize("name", ["neg_mae", "accuracy_drop", "error_free_rate", "accuracy_l2", "acc_std"])
def test_a_name_that_can_be_read_both_ways_gives_no_direction(name):
    assert is_higher_better(name) is None

"""Whether a metric is better when it is higher, as far as its name tells."""

import re

_LOWER = {
    *("loss", "error", "err", "errors", "mae", "mse", "rmse", "rmsle", "mape", "smape", "l1", "l2", "nll", "ece"),
    *(
        "perplexity",
        "ppl",
        "bpb",
        "bpc",
        "wer",
        "cer",
        "eer",
        "fid",
        "kid",
        "lpips",
        "epe",
        "distance",
        "chamfer",
        "kl",
    ),
}
_HIGHER = {
    *("accuracy", "acc", "top1", "top5", "precision", "recall", "f1", "auc", "auroc", "ap", "map", "iou", "miou"),
    *("dice", "psnr", "ssim", "bleu", "rouge", "r2", "ndcg", "mrr", "mcc", "correlation", "reward", "knn"),
}


def is_higher_better(metric: str) -> bool | None:
    """None if the name does not tell. A word such as "error" wins, as in `top1_error`."""
    words = set(re.split(r"[^a-z0-9]+", metric.lower()))
    if words & _LOWER or metric.endswith("loss"):
        return False
    return True if words & _HIGHER else None

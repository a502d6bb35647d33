"""Tells from a metric's name whether higher values are better."""

import re

_ERRORS = {"loss", "error", "err", "errors"}
_LOWER = {
    *("mae", "mse", "rmse", "rmsle", "mape", "smape", "l1", "l2", "nll", "ece", "brier", "perplexity", "ppl", "bpb"),
    *("bpc", "wer", "cer", "eer", "fid", "kid", "lpips", "epe", "distance", "chamfer", "hausdorff", "kl"),
}
_HIGHER = {
    *("accuracy", "acc", "top1", "top5", "precision", "recall", "f1", "auc", "auroc", "ap", "map", "iou", "miou"),
    *("dice", "psnr", "ssim", "bleu", "rouge", "r2", "ndcg", "mrr", "mcc", "correlation", "reward", "knn"),
}
# These words may reverse a metric's direction, as in neg_mae or accuracy_drop.
_REVERSING = {
    *("neg", "negative", "negated", "minus", "inv", "inverse", "no", "non", "free", "without", "within", "below"),
    *("under", "drop", "gap", "delta", "diff", "reduction", "decrease", "gain", "improvement", "std", "variance"),
}


def is_higher_better(metric: str) -> bool | None:
    """Returns None if the name does not tell. A word such as "error" decides, as in `top1_error`."""
    words = set(re.split(r"[^a-z0-9]+", metric.lower()))
    if words & _REVERSING:
        return None
    if words & _ERRORS or metric.endswith("loss"):
        return False
    higher, lower = bool(words & _HIGHER), bool(words & _LOWER)
    return None if higher == lower else higher

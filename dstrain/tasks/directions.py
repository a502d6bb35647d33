"""Whether a metric is better when it is higher, as far as its name tells."""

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
# These words may turn a metric round, as in neg_mae or accuracy_drop.
_TURNING = {
    *("neg", "negative", "negated", "minus", "inv", "inverse", "no", "non", "free", "without", "within", "below"),
    *("under", "drop", "gap", "delta", "diff", "reduction", "decrease", "gain", "improvement", "std", "variance"),
}


def is_higher_better(metric: str) -> bool | None:
    """None if the name does not tell. A word such as "error" wins, as in `top1_error`."""
    words = set(re.split(r"[^a-z0-9]+", metric.lower()))
    if words & _TURNING:
        return None
    if words & _ERRORS or metric.endswith("loss"):
        return False
    higher, lower = bool(words & _HIGHER), bool(words & _LOWER)
    return None if higher == lower else higher

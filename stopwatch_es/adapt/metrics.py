"""Infers from a metric's name whether it is minimized or maximized, and which data it is measured on."""

import re

from .._rule import Mode

MINIMIZED_WORDS = """
    loss losses cost error errors err mae mse rmse msle rmsle mape smape mase wer cer eer perplexity ppl
    bpc bpb nll logloss crossentropy hinge huber logcosh poisson kl kld kldivergence fid lpips ece brier
    fpr fnr
"""
MAXIMIZED_WORDS = """
    acc accuracy accuracies auc auroc auprc aucpr f1 f1score fbeta fscore fmeasure precision recall
    sensitivity specificity ap map iou miou jaccard dice bleu sacrebleu chrf rouge rougel rougelsum meteor
    cider em r2 mcc matthews kappa pearson pearsonr spearman spearmanr ndcg mrr psnr ssim reward
    correlation
"""
MODE_BY_WORD: dict[str, Mode] = {
    **dict.fromkeys(MINIMIZED_WORDS.split(), "min"),
    **dict.fromkeys(MAXIMIZED_WORDS.split(), "max"),
}
MODE_BY_PHRASE: dict[str, Mode] = {
    "cross entropy": "min",
    "log cosh": "min",
    "false positives": "min",
    "false negatives": "min",
    "true positives": "max",
    "true negatives": "max",
    "f beta": "max",
    "exact match": "max",
    "cosine similarity": "max",
    "io u": "max",  # how Keras names IoU
}
COST_NAMES = """
    mean_squared_error root_mean_squared_error mean_absolute_error mean_absolute_percentage_error
    error_rate word_error_rate character_error_rate equal_error_rate cross_entropy kl_divergence brier_score
"""
VALIDATION_WORDS = {"val", "valid", "validation", "eval", "dev"}


def escape_control_characters(name: str) -> str:
    """Escape the control characters in `name`, so that it stays text in a terminal or a plot."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)


def split_words(name: str) -> list[str]:
    """Split `name` into lowercase words, also at camelCase, except in known words such as mAP and IoU."""
    words = []
    for word in re.findall(r"[^\W_]+", name):
        parts = [word] if _get_word_mode(word.lower()) else re.split(r"(?<=[a-z])(?=[A-Z])", word)
        words += [part.lower() for part in parts]
    return words


def _get_word_mode(word: str) -> Mode | None:
    """Return "min" for a word such as "loss", "max" for one such as "acc1", or None for an unknown word."""
    return MODE_BY_WORD.get(word) or MODE_BY_WORD.get(word.rstrip("0123456789"))  # mAP50, acc1


def is_validation_metric(name: str) -> bool:
    """Return whether `name` says that the metric is measured on held-out data."""
    return not {*VALIDATION_WORDS, "test"}.isdisjoint(split_words(name))


def is_training_metric(name: str) -> bool:
    """Return whether `name` says that the metric is measured while training."""
    return not is_validation_metric(name) and not {"train", "training"}.isdisjoint(split_words(name))


def is_known_cost(name: str) -> bool:
    """Return whether `name` is exactly a known lower-is-better metric: "wer" is, "one_minus_wer" is not."""
    return "_".join(split_words(name)) in (MINIMIZED_WORDS + COST_NAMES).split()


def guess_mode(name: str) -> Mode | None:
    """Return "min" or "max" as the metric's `name` implies, or None if it implies neither or both."""
    parts = split_words(name)
    if {"neg", "negative", "minus", "inv", "inverse", "std", "stderr"} & set(parts):
        return None
    if name.lower().endswith("loss"):
        return "min"
    text = f" {' '.join(parts)} "
    modes = {mode for part in parts if (mode := _get_word_mode(part))}
    modes |= {mode for phrase, mode in MODE_BY_PHRASE.items() if f" {phrase} " in text}
    if not modes and re.search(r" top ?\d+ ", text):  # an accuracy, unless it says top1_error
        return "max"
    return modes.pop() if len(modes) == 1 else None


def infer_mode(name: str) -> Mode:
    """Return "min" or "max" as the metric's `name` implies, or raise `ValueError` if that is unclear."""
    mode = guess_mode(name)
    if mode is None:
        raise ValueError(f"cannot infer mode from the metric's name {name!r}; set mode to 'min' or 'max'")
    return mode

"""Derives the dataset and the direction of a metric from its name, `eval_[<dataset>_]<metric>`."""

from transformers import TrainingArguments

from stopwatch_es._rule import Mode
from stopwatch_es.adapt.metrics import guess_mode, is_known_cost, split_words

# `guess_mode` returns None for a name with one of these words, which would hide the cost in the name.
INVERTING_WORDS = {"minus", "inv", "inverse"}


def add_eval_prefix(metric: str) -> str:
    """Return `metric` with the `eval_` prefix, unless it already has it."""
    return "eval_" + metric.removeprefix("eval_")


def is_metric_for_best_model(monitor: str, args: TrainingArguments) -> bool:
    """Return whether the Trainer selects its best checkpoint by `monitor`."""
    return add_eval_prefix(args.metric_for_best_model or "") == monitor


def split_metric_name(monitor: str, eval_dataset: object) -> tuple[list[object], str]:
    """Return the datasets that `monitor` is computed on, and its name without the prefixes."""
    name = monitor.removeprefix("eval_")
    if not isinstance(eval_dataset, dict):
        return [eval_dataset], name
    datasets = {f"{key}_": dataset for key, dataset in eval_dataset.items()}
    prefix = max(filter(name.startswith, datasets), key=len, default=None)
    if prefix is None:
        return list(datasets.values()), name
    return [datasets[prefix]], name.removeprefix(prefix)


def resolve_mode(trainer_mode: Mode, monitor: str, eval_dataset: object) -> Mode:
    """Return "min" if `monitor` names a known cost such as "wer", or else `trainer_mode`.

    `trainer_mode` comes from `greater_is_better`, which defaults to True for any name that does not end in
    "loss". Raise `ValueError` if it is "max" and only part of the name implies a cost. `eval_dataset`
    supplies the dataset prefixes to strip from `monitor`.
    """
    _, name = split_metric_name(monitor, eval_dataset)
    if trainer_mode == "min" or name.endswith("loss"):
        return trainer_mode
    if is_known_cost(name):
        return "min"
    base_name = "_".join(word for word in split_words(name) if word not in INVERTING_WORDS)
    if guess_mode(base_name) == "min":
        raise ValueError(
            f"cannot infer mode for monitor={monitor!r}: greater_is_better=True may be the Trainer's "
            "default, and part of the name implies a cost; set mode to 'min' or 'max'"
        )
    return trainer_mode

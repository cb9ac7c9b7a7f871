"""Rule 2: each validation takes a snapshot of the weights that it runs on, and a new best keeps it.

So later swaps and edits do not matter. The snapshot is updated in one case: a non-trainable entry that the
validation modifies is saved with its new value.

A metric that is reported after the validation's last batch may be computed from those batches, or measured
again. The difference matters only if the model has run on other weights in between.
"""

from collections.abc import Hashable, Mapping

from ..weights.tree import Weights
from .binding import ForwardPassDetector, Model
from .metrics import is_training_metric, is_validation_metric
from .stopper import Stopper


class ValidationSnapshot:
    """The copy of the weights that one validation runs on. It is closed between validations."""

    weights: Weights = None
    is_open = False
    _detector: ForwardPassDetector | None = None

    def __init__(self, stopper: Stopper) -> None:
        self._stopper = stopper
        self._non_trainable_fingerprints: list[Mapping[Hashable, object]] = []  # before, and in the snapshot

    def open(self, model: Model) -> None:
        """Start a validation: fingerprint the weights of `model`, so that a later swap is detected.

        Call it after training has paused, and before a callback such as EMA can swap the weights.
        """
        self._training_fingerprint, non_trainable = self._stopper.binding.fingerprint_model(model)
        self._non_trainable_fingerprints = [non_trainable]
        self.is_open = True

    def take_snapshot(self, model: Model) -> bool:
        """Copy the weights of `model` once, and return whether they were swapped in since `open`."""
        if not self.is_open or self.weights is not None:
            return False
        binding = self._stopper.binding
        live_weights = binding.capture(model)
        self._validated_fingerprint, non_trainable = binding.fingerprint_model(model)
        self._non_trainable_fingerprints[1:] = [non_trainable]
        self.weights = self._stopper.stage_weights(live_weights)  # last, since it evicts the CPU caches
        return self._validated_fingerprint != self._training_fingerprint

    def await_late_metric(self, model: Model) -> None:
        """Start detecting whether `model` runs a forward pass on weights other than the snapshot's.

        Call it if the validation's batches did not report the metric, which may then be measured again later.
        """
        if self.weights is not None:
            self._detector = self._stopper.binding.detect_forward_pass(model, self._validated_fingerprint)

    def discard_weights(self) -> None:
        """Drop the copied weights, so that `take_snapshot` copies again for the next validation dataset."""
        if self._detector is not None:
            self._detector.close()
        self.weights = self._detector = None

    def close(self) -> None:
        """Drop the copied weights and fingerprints; later metrics belong to the model's current weights."""
        self.discard_weights()
        self.is_open = False
        self._non_trainable_fingerprints = []

    def update_non_trainable(self, model: Model) -> None:
        """Copy the non-trainable entries that the validation modified from `model` into the snapshot.

        An entry is modified if it differs both from its value before the validation and from its value in
        the snapshot. That includes a calibrated threshold, and excludes a buffer that was swapped back.
        """
        if self.weights is None:
            return
        binding = self._stopper.binding
        modified_keys = [
            key
            for key, fingerprint in binding.fingerprint_non_trainable(model).items()
            if all(fingerprint != earlier.get(key) for earlier in self._non_trainable_fingerprints)
        ]
        if self._stopper.communicator.reduce_any(bool(modified_keys)):
            live = binding.capture(model)
            entries = {key: live[key] for key in modified_keys if isinstance(live, list) or key in live}
            self._stopper.update_staged_weights(self.weights, entries)

    def get_scored_weights(self, model: Model, monitor: str) -> Weights:
        """Return the weights that the metric `monitor` was measured on: the snapshot, or the live ones."""
        binding, detector = self._stopper.binding, self._detector
        if self.weights is None:
            return binding.capture(model)
        self.update_non_trainable(model)
        may_be_remeasured = detector is not None and (
            detector.has_detected_pass or is_training_metric(monitor)
        )
        if not self._stopper.communicator.reduce_any(may_be_remeasured):
            return self.weights
        if not is_validation_metric(monitor):
            return binding.capture(model)
        if binding.fingerprint_trainable(model) != self._validated_fingerprint:
            raise ValueError(
                f"monitor={monitor!r} was reported after its validation, and the weights have changed since, "
                "so it is unknown which weights scored it. Log the metric from the validation's own steps, "
                "or pass restore_best_weights=False"
            )
        return self.weights

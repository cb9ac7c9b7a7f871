"""Keeps the best weights in the module during the `validate`, `test` and `predict` that follow a fit."""

from torch import nn

from stopwatch_es.adapt import Fit

from ..torch.fingerprints import Fingerprint


class WeightSwapGuard:
    """Restores the best weights if a callback swaps them out at the start of an evaluation loop.

    A callback that swapped in a moving average for each validation also does so after the fit, and its
    average is that of the last step.
    """

    def __init__(self, fit: Fit) -> None:
        self._fit = fit
        self._best_fingerprint = Fingerprint(fit.model.parameters())
        self._expects_swap = False

    def begin_loop(self, module: nn.Module) -> None:
        """Record whether `module` enters this evaluation loop with the best weights."""
        self._expects_swap = self._has_best_weights(module)

    def begin_batch(self, module: nn.Module) -> None:
        """Restore the best weights at the loop's first batch, if they were replaced since `begin_loop`."""
        if self._expects_swap and not self._has_best_weights(module):
            self._fit.restore(module)
        self._expects_swap = False

    def _has_best_weights(self, module: nn.Module) -> bool:
        """Return whether a sample of the parameters of `module` matches that of the best weights."""
        return self._best_fingerprint.is_close(Fingerprint(module.parameters()))

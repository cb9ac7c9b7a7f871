"""Fixtures for the torch adapter's tests."""

import pytest

from stopwatch_es.adapters.torch import EarlyStopping
from tests.adapters.torch.helpers import SAVER_OPTIONS


@pytest.fixture(params=SAVER_OPTIONS)
def stopper(request):
    return EarlyStopping(2, **SAVER_OPTIONS[request.param]())

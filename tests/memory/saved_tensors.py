"""Autograd's saved tensors can be read without being unpacked only on newer versions of torch."""

import pytest

from stepscope.capture.torch_internals.features import SHOWS_SAVED_TENSORS

needs_saved_tensors = pytest.mark.skipif(not SHOWS_SAVED_TENSORS, reason="this torch hides what autograd has saved")

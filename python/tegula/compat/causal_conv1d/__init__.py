"""The interface of causal-conv1d, on tegula's kernels."""

from tegula.compat.causal_conv1d.causal_conv1d_interface import causal_conv1d_fn as causal_conv1d_fn
from tegula.compat.causal_conv1d.causal_conv1d_interface import causal_conv1d_update as causal_conv1d_update

__version__ = "1.6.0"

"""Kernels for the sequence layers of language models."""

from tegula import compat as compat
from tegula._info import build_info as build_info
from tegula._info import kernels as kernels
from tegula.ssd import ssd_scan as ssd_scan

__version__ = build_info().version

"""Kernels for the sequence layers of language models."""

from tegula import compat as compat
from tegula import distributed as distributed
from tegula._info import build_info as build_info
from tegula._info import kernels as kernels
from tegula._patch import PatchReport as PatchReport
from tegula._patch import patch as patch
from tegula.conv import causal_conv as causal_conv
from tegula.conv import causal_conv_step as causal_conv_step
from tegula.layout import convert as convert
from tegula.layout import dequantize as dequantize
from tegula.layout import permute as permute
from tegula.layout import quantize as quantize
from tegula.layout import transpose as transpose
from tegula.mixer import mamba2_mixer as mamba2_mixer
from tegula.mixer import mamba2_mixer_step as mamba2_mixer_step
from tegula.mla import merge_attention as merge_attention
from tegula.mla import mla_decode as mla_decode
from tegula.mla import mla_decode_workspace as mla_decode_workspace
from tegula.mla import mla_schedule as mla_schedule
from tegula.mla_cache import MlaCache as MlaCache
from tegula.norm import rms_norm as rms_norm
from tegula.ssd import ssd_scan as ssd_scan
from tegula.ssd import ssd_step as ssd_step

__version__ = build_info().version

"""FlashMLA's calls and those of its FP8 forks, on tegula's kernels."""

from tegula.compat.flash_mla.flash_mla_interface import (
    FlashMLASchedMeta,
    flash_mla_sparse_fwd,
    flash_mla_with_kvcache,
    flash_mla_with_kvcache_fp8,
    get_mla_decoding_metadata_dense_fp8,
    get_mla_metadata,
    get_mla_metadata_dense_fp8,
)

__version__ = "1.0.0"
__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_decoding_metadata_dense_fp8",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]

"""mamba_ssm's Mamba-2 scan and decoding step, on tegula's kernels."""

__version__ = "2.3.0"

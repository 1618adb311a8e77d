"""The place of mamba_ssm's Triton kernels. Nothing here uses Triton."""

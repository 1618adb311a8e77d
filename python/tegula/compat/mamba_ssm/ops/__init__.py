"""The place of mamba_ssm's operations."""

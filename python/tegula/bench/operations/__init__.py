"""Benchmark rows. Each module here has `rows(device: torch.device) -> Iterable[Row]`, and is found by its place."""

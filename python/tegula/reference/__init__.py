"""Plain float64 definitions of the operations, to test against."""

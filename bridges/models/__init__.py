"""The contract, its plans, and the shims that put a framework's models behind it."""

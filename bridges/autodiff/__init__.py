"""Differentiation across frameworks: values, weights, the tape and derivatives."""

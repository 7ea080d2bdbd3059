"""Writes a model as one ONNX file.

An export records real inference passes at several sizes, which show how arrays flow between the stages and
which of their axes are open. Each stage then goes through its framework's exporter, and the graphs are joined.
"""

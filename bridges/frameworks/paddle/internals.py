"""Paddle's non-public names: the tables in which a layer keeps its parts."""

CHILDREN, WEIGHTS = "_sub_layers", ("_parameters", "_buffers")
HOOKS = ("_forward_pre_hooks", "_forward_post_hooks")
STATISTICS = ("_mean", "_variance")  # Batch norm lists these among its parameters.

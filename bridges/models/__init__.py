"""Models: the contract, shims, combinators, optimizers and checkpoints."""

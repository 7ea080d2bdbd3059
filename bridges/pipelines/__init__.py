"""Models made of models: combinators, sequences and profiles."""

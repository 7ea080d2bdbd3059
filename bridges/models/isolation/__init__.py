"""Keeps calls of one model apart: replicas, locks, and the generators that a call borrows."""

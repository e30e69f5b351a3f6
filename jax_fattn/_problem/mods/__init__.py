"""A user's `score_mod` or `mask_mod`, from its trace to what the engines get.

docs/internals/mods.md describes the steps.
"""

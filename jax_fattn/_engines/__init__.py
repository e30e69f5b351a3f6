"""The ways to compute a problem, and the choice among them."""

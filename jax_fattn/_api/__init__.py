"""The entry points, and the checks of their arguments."""

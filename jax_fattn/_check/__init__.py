"""What `python -m jax_fattn` checks. The tests state their problems in the same terms."""

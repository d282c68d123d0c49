"""Chains through rounds, eager or compiled."""

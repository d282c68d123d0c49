"""Exact bias laws, from an algorithm's own round and with no floating point."""

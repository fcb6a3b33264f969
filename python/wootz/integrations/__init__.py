"""Wootz inside other engines. They are adapters over the public ops."""

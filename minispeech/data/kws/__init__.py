"""Keyword clips, rooms, and the scenes that are made of them."""

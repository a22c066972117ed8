"""Rows from files, and prompts from rows."""

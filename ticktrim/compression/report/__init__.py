"""A compression run as a page and as text."""

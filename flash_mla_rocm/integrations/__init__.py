"""Adapters for other libraries. Each is imported by name, since each needs its library."""

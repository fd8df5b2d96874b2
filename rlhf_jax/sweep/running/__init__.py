"""Compiling replications, running them on devices and storing their rows."""

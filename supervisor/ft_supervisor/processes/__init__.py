"""Owning a tree of processes on Linux."""

"""Decisions: which rank is hung, which caused a fault, whether to restart. They use no clock, socket or process."""

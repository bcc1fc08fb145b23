"""Decisions: who is hung, who is to blame, whether to restart. No clock, socket or process."""

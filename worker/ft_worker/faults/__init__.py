"""Breaks a rank on request, and records what a drill compares. A job that asks for neither never imports it."""

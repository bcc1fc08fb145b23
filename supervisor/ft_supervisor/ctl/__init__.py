"""`ftctl`."""

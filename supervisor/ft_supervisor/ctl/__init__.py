"""`ftctl`: its command line in `main`, and a module for each group of commands."""

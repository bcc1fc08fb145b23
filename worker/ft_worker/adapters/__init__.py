"""What other libraries get under `ft_launcher`. Each module has an `install`, which must not import its library."""

"""What other libraries get under `ft_launcher`. Each adapter has an `install`, which must not import its library."""

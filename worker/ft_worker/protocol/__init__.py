"""What ranks and the launcher share. Nothing here imports torch."""

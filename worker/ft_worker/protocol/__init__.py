"""What ranks and the launcher share. It needs only the standard library, since every process of a job loads it."""

"""What runs in each Python process of a job before its script does, so that the script needs no change."""

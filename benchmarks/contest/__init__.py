"""`make bench`: this project, its peers and the floors, on the same jobs."""

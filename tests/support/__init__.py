"""Code that the tests share. The benchmarks run their jobs with it too."""

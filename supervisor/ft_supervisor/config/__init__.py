"""From the command line, `PET_*` variables and YAML to one checked description of the job."""

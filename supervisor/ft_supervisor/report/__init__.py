"""What a run's faults cost, and where its time went: `ftctl report`, and the launcher's summary."""

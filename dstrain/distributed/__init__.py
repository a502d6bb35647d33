"""The ranks of a job: their layout, collectives, launchers, signals and the watchdog."""

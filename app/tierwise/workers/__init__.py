"""Background jobs: the auditor, the autopilot supervisor, the trainers and the notifier."""

"""A study: `spec.StudyConfig` lists its jobs, and `runner.StudyRunner` trains and evaluates them."""

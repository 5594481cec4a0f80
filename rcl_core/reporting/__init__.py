"""Tables, figures and reports, computed from result files only. Nothing here imports torch."""

"""What joins the notebooks to `params.yaml` and DVC."""

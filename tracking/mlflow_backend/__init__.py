"""MLflow: tracking URIs, synchronization of runs, the model registry and the UI."""

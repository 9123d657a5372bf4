"""One trial's pipeline, and the stage cache that trials share."""

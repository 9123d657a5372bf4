"""All code that depends on Ultralytics' internals. `tests/slimcore/yolo` compares it with stock behavior.

Keep this file free of imports: `slimcore.data` uses `environment`, and must not load torch.
"""

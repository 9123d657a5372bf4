"""The agent that runs on a target. It is sent with each request, and requires Python 3.8 and the runtime.

From slimcore, it may import only this package, `latency.exclusive_lock` and `locks`.
"""

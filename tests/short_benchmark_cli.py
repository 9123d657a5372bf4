"""The command line, with latency measurements of a fraction of a second.

A measurement otherwise occupies a core for several seconds, and pauses every trial on the machine. A short
one is noisier, so a test whose outcome depends on latencies runs `python -m slimsweep` instead.
"""

from slimcore.latency import client
from slimsweep.cli import main

if __name__ == "__main__":
    client.BENCHMARK_DURATION_S = 0.1
    main()

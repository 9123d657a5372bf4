"""Multi-trial sweeps: settings, planning, search, the trial pipeline, execution on Ray and releases."""

import slimcore  # noqa: F401 (sets the libraries' environment variables before they are imported)

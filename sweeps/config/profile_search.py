"""Restricts a stored sweep's search to the values that its targets' profiles accept."""

from collections.abc import Iterable, Mapping
from typing import Any

from slimcore.latency.target import Target
from slimcore.profiles import PROFILES
from sweeps.config.search_space import get_bounds_or_choices


def restrict_search(search: Mapping[str, Any], targets: Iterable[Target]) -> dict[str, Any]:
    """Remove the choices that a profile rejects. A dimension with none left gets the profile's default."""
    restricted_search = dict(search)
    for target in targets:
        for name, allowed_values in PROFILES[target.profile].allowed_values.items():
            if name not in search:
                continue
            choices = get_bounds_or_choices(restricted_search[name])
            allowed_choices = [choice for choice in choices if choice in allowed_values]
            if allowed_choices != choices:
                restricted_search[name] = allowed_choices or allowed_values[0]
    return restricted_search

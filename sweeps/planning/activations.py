"""Resolves the default of `search.activation`."""

from slimcore.yolo.activation import SMOOTH_ACTIVATION_TYPES
from slimcore.yolo.checkpoint import Network
from sweeps.config.schema import SweepSettings
from tracking.records import SweepRecord

ACTIVATION_CHOICES = ("keep", "relu")


def resolve_activations(
    settings: SweepSettings, model: Network, previous: SweepRecord | None
) -> SweepSettings:
    """Return `settings` with ReLU as a choice where it is likely to be faster at equal accuracy.

    An `activation` that the user set is unchanged.

    Args:
        settings: The user's settings, in which `finetune.epochs` is still None if it was omitted.
        model: The base model.
        previous: The stored sweep, when resuming. ReLU is never added to one that did not search it.
    """
    dimensions = settings.get_search_dimensions()
    if "activation" in dimensions or "activation" in settings.prune.model_fields_set:
        return settings
    if previous and "activation" not in previous.settings["search"]:
        return settings

    target = next(iter(settings.targets.values()))
    # On a CPU, INT8 speeds up the convolutions but not a smooth activation, which then has a large share.
    is_faster = (
        target.precision == "int8"
        and target.has_additive_latency
        and any(isinstance(module, SMOOTH_ACTIVATION_TYPES) for module in model.modules())
    )
    # ReLU's accuracy has been measured only after the default criterion and fine-tuning length.
    has_default_recipe = dimensions["criterion"] == "fisher" and not settings.finetune.epochs
    if not (is_faster and has_default_recipe and settings.has_guided_size_search):
        return settings
    return settings.model_copy(update={"search": settings.search | {"activation": list(ACTIVATION_CHOICES)}})

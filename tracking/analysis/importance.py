"""Hyperparameter importance, by Optuna's mean decrease in impurity over a random forest.

Optuna's default evaluator, PED-ANOVA, uses only the top few trials, which is too noisy in a sweep of ten.
"""

import itertools
from collections.abc import Sequence
from typing import Any

from tracking.analysis.result_row import ResultRow
from tracking.records import drop_inactive_params

MIN_TRIAL_COUNT = 5
"""The fewest fully fine-tuned trials for which importances are computed."""
_TREE_COUNT = 32


def compute_importances(rows: Sequence[ResultRow]) -> dict[str, list[float]]:
    """Return each varied setting's importance for mAP and for latency, in descending order of their sum.

    The result is empty with fewer than `MIN_TRIAL_COUNT` rows, or fewer than two varied settings.
    """
    trial_settings = [drop_inactive_params(row.settings) for row in rows]
    columns = {}
    for name in dict.fromkeys(itertools.chain.from_iterable(trial_settings)):
        values = [settings.get(name) for settings in trial_settings]
        if len(set(values) - {None}) > 1:
            columns[name] = _fill_inactive_values(values)
    if len(rows) < MIN_TRIAL_COUNT or len(columns) < 2:
        return {}
    # Optuna and scikit-learn take longer to import than a report takes to write.
    import optuna

    from tracking.analysis.optuna_study import create_study, infer_distributions

    trial_params = [{name: values[index] for name, values in columns.items()} for index in range(len(rows))]
    distributions = infer_distributions(trial_params)
    study = create_study(["map50_95", "latency_ms"])
    for row, params in zip(rows, trial_params, strict=True):
        objective_values = [row.map50_95 or 0, row.latency_ms or 0]
        study.add_trial(
            optuna.trial.create_trial(params=params, distributions=distributions, values=objective_values)
        )
    evaluator = optuna.importance.MeanDecreaseImpurityImportanceEvaluator(n_trees=_TREE_COUNT, seed=0)
    per_objective = [
        optuna.importance.get_param_importances(study, evaluator=evaluator, target=target)
        for target in (lambda trial: trial.values[0], lambda trial: trial.values[1])
    ]
    importances = {name: [round(float(each[name]), 3) for each in per_objective] for name in distributions}
    return dict(sorted(importances.items(), key=lambda item: -sum(item[1])))


def _fill_inactive_values(values: list[Any]) -> list[Any]:
    """Replace each None with the active values in rotation, so that inactivity is not a feature."""
    active_values = itertools.cycle(value for value in values if value is not None)
    return [next(active_values) if value is None else value for value in values]

"""An Optuna storage whose trials can follow their records."""

from typing import override

from optuna.storages import InMemoryStorage
from optuna.trial import FrozenTrial, TrialState


class MutableStorage(InMemoryStorage):
    """Allows a finished trial to change, since a latency can arrive late and a failed trial is retried."""

    @override
    def check_trial_is_updatable(self, trial_id: int, trial_state: TrialState) -> None:
        """Accept a trial in any state."""

    def update_trial(self, study_name: str, number: int, source: FrozenTrial) -> None:
        """Copy the parameters, attributes, constraints, state and values of `source` to trial `number`."""
        study_id = self.get_study_id_from_name(study_name)
        trial_id = self.get_trial_id_from_study_id_trial_number(study_id, number)
        if source.params != self.get_trial_params(trial_id):
            for name, distribution in source.distributions.items():
                internal_value = distribution.to_internal_repr(source.params[name])
                self.set_trial_param(trial_id, name, internal_value, distribution)
        for key, value in source.user_attrs.items():
            self.set_trial_user_attr(trial_id, key, value)
        # Optuna stores constraints as system attributes.
        for key, value in source.system_attrs.items():
            self.set_trial_system_attr(trial_id, key, value)
        if source.state == TrialState.RUNNING:
            # Only a waiting trial can enter this state.
            self.set_trial_state_values(trial_id, TrialState.WAITING)
        self.set_trial_state_values(trial_id, source.state, source.values)

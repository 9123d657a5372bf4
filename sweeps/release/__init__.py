"""Export, measurement and registration of one trial of a sweep as a release."""

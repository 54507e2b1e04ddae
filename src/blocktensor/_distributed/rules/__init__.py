"""Running torch calls on DTensors by the plans of `blocktensor.spmd`."""

"""The one core under every host: admission, the step, data sets, metrics and status."""

"""What every other package stands on: errors, checks of arguments, files. Only `checks` and `detector` import JAX."""

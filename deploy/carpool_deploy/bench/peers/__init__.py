"""Other CPU engines, for `carpool bench --peers`. None is a dependency of Carpool."""

"""One folder for each framework. Only its own folder imports a framework."""

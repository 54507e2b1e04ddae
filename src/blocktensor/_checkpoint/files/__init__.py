"""Finding, reading and writing files safely, whatever they hold."""

"""One file a model. Each imports only torch and the standard library, so it copies out alone."""

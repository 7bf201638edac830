"""The path of a call, from the public verbs down to a backend's launcher, eagerly or as a torch operator."""

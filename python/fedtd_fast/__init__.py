"""A lab for backdoor attacks and defenses in federated learning."""

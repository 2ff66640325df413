"""`--preset auto`: choose and train the best model that a time budget allows. docs/auto.md describes the policy."""

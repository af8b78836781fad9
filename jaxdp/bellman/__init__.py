"""Which equation is solved: a model, a discount and a rule over actions."""

"""How far off a value is, however it was found.

`bounds` gives one bound for all states, and `stop` decides from it when a run ends. `statewise`
gives each state its own bound where one for all is not enough. `ties` reads off the policy.
"""

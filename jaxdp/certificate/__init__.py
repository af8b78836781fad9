"""What the textbook's one bound for all states leaves to do.

`stall` tells when rounding has ended a run. `statewise` and `enclosure` give each state a bound of
its own, over short and long horizons. `ties` reads off the policy.
"""

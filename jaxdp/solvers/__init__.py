"""The public solvers, and what runs them.

`harness` is what the four criteria share: it runs one as a program, differentiates it and reports
its failures. `driver` is the discounted and total reward, in three steps: `undiscounted.prepare`,
`iterating.iterate` and `certifying.certify`.
"""

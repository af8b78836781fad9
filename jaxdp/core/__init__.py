"""What every layer shares: result types, input checks and helpers for traced code."""

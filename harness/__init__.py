"""What an operator runs: plan, sweep, bench, report."""

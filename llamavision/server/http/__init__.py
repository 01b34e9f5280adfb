"""What every route shares: access rules, limits, and reporting errors."""

"""The site's rules: request admission, round limits, rosters, privacy budgets and small counts."""

"""Recording of server scores, and the forecasts, verdicts and comparisons derived from them."""

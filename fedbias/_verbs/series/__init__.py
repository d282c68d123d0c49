"""Statistics of numbers from any source: `summarize`, `richardson` and `fit_intercept`."""

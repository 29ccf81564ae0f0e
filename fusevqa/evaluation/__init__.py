"""Model-agnostic evaluation: run systems on a split, score them and compare them.

`evaluator.evaluate` runs these stages in order:

1. `inference` collects the answers of each `system.System`, and `predictions` reads answer files.
2. `scoring` scores each answer with the benchmark's rule, and aggregates the scores into `results`.
   Its confidence intervals and paired tests come from `intervals`.
3. `output` writes the output directory, and `report` renders the tables and the HTML page.
"""
